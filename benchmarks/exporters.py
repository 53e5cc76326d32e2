"""A fleet of busy, healthy dcgm-exporters, each on a port of its own: `python -m benchmarks.exporters COUNT FILE`.

Each has 8 GPUs with pod labels, the usual counters and the health counters. Gauges vary from scrape to scrape, and
traffic and energy counters grow. The ports are written to FILE.
"""

import asyncio
import json
import random
import resource
import sys
import time
from functools import partial
from pathlib import Path

from tests.standins.exporter import Node, render

_QUIET = (
    *("ENC_UTIL", "DEC_UTIL", "VGPU_LICENSE_STATUS", "ROW_REMAP_PENDING"),
    *("CORRECTABLE_REMAPPED_ROWS", "UNCORRECTABLE_REMAPPED_ROWS", "THERMAL_VIOLATION"),
)
_STARTED = time.time()


def node_name(number):
    return f"gpu{number:04}"


def busy_node(number):
    node = Node(node_name(number), gpus=8)
    node.set(**dict.fromkeys(_QUIET, 0))
    for gpu in node.gpus:
        gpu.pod = f"team-{number // 64}/train-{number // 8}-worker-{number % 8}"
    return node


def scrape(node):
    age = time.time() - _STARTED
    for gpu in node.gpus:
        used = random.randint(60000, 62000)
        gpu.set(
            SM_CLOCK=random.choice((1950, 1965, 1980)),
            GPU_TEMP=random.randint(55, 66),
            MEMORY_TEMP=random.randint(60, 70),
            POWER_USAGE=f"{random.uniform(560, 680):.6f}",
            TOTAL_ENERGY_CONSUMPTION=int(9e9 + 62e4 * age),
            GPU_UTIL=random.randint(90, 100),
            MEM_COPY_UTIL=random.randint(35, 55),
            FB_USED=used,
            FB_FREE=81000 - used,
            NVLINK_BANDWIDTH_TOTAL=int(1e7 + 4e4 * age),
            DCGM_FI_PROF_GR_ENGINE_ACTIVE=f"{random.uniform(0.9, 1):.6f}",
            DCGM_FI_PROF_PIPE_TENSOR_ACTIVE=f"{random.uniform(0.45, 0.55):.6f}",
            DCGM_FI_PROF_DRAM_ACTIVE=f"{random.uniform(0.3, 0.4):.6f}",
            DCGM_FI_PROF_PCIE_TX_BYTES=random.randint(10**7, 10**9),
            DCGM_FI_PROF_PCIE_RX_BYTES=random.randint(10**7, 10**9),
        )
    return render([node])


async def answer(node, served, reader, writer):
    try:
        while True:
            path = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode()
            if path in served:
                served[path] += 1
            body = (scrape(node) if path in served else json.dumps(served)).encode()
            writer.write(
                b"HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nContent-Length: %d\r\n\r\n" % len(body) + body
            )
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def serve(count, ports_file):
    served = {"/metrics": 0, "/discarded": 0}
    servers = [await asyncio.start_server(partial(answer, busy_node(n), served), "127.0.0.1", 0) for n in range(count)]
    draft = ports_file.with_suffix(".new")
    draft.write_text(json.dumps([server.sockets[0].getsockname()[1] for server in servers]))
    draft.replace(ports_file)
    await asyncio.Event().wait()


def allow_many_files():
    """For this process and those that it starts."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1]), Path(sys.argv[2])))
