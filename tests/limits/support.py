import io
import json


async def post(rig, body, **headers):
    """The status, and the cause of a refusal."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    async with rig.client.post("/v1/reports", data=io.BytesIO(data), headers=headers) as reply:
        return reply.status, (await reply.json()).get("error", "")


def padded(node, size):
    return f'{{"node": "{node}"}}'.encode().ljust(size)


def xids(count, code=13, first=0):
    return [{"id": first + number, "code": code, "pci": "0000:3b:00"} for number in range(count)]


def rack(node):
    """72 GPUs, each in seven MIG slices that all have a job and a process."""
    gpus = [
        {
            "uuid": f"GPU-{node}-{index:032}",
            "index": index,
            "signals": {"util": 0.5, "temperature": 50} | {f"later_signal_{number}": 1 for number in range(38)},
            "mig": [{"instance": one, "uuid": f"MIG-{index:032}{one}", "profile": "1g.10gb"} for one in range(7)],
            "jobs": [{"id": f"team/job-{index}-{one}", "team": "team", "instance": one} for one in range(7)],
            "processes": [{"pid": one, "name": "python", "memory_used": 1e9} for one in range(7)],
        }
        for index in range(72)
    ]
    return {"node": node, "source": "agent", "gpus": gpus, "ports": [{"name": f"mlx5_{n}/1"} for n in range(90)]}
