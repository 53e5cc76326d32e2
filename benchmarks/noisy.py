"""How long another node's Xid takes to reach the scheduler while one node floods the controller, on loopback."""

import asyncio
import http.client
import json
import multiprocessing
import statistics
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import structlog

from healthguard.adapters.formats.reports import decode_report
from healthguard.controller.http.report_limits import MAX_EVENTS, ReportLimits, work_of
from healthguard.core.inputs import NodeChanged
from healthguard.model.scheduling import NodeView
from tests.controller.rig import running, until
from tests.end_to_end.running import xid
from tests.limits.support import padded, xids

CONNECTIONS, SAMPLES = 4, 15
FLOODS = {
    "nothing": None,
    "small posts": b'{"node": "gpu1"}',
    "4 MiB bodies": padded("gpu1", 4 * 2**20),
    "4,096 events": json.dumps({"node": "gpu1", "events": [one | {"id": None} for one in xids(MAX_EVENTS)]}).encode(),
}


def flood(port, body):
    def post():
        connection = http.client.HTTPConnection("127.0.0.1", port)
        while True:
            with suppress(OSError, http.client.HTTPException):
                connection.request("POST", "/v1/reports", body)
                connection.getresponse().read()
                continue
            connection.close()

    for _ in range(CONNECTIONS - 1):
        threading.Thread(target=post).start()
    post()


async def measure(name, body, folder):
    async with running(folder) as rig:
        type(rig.clock).__call__ = lambda _: 1.8e9 + time.monotonic()
        flooder = multiprocessing.Process(target=flood, args=(rig.client.port, body), daemon=True)
        if body:
            flooder.start()
            await until(lambda: rig.controller.reports)
        times, cpu = [], []
        for node in (f"quiet{number}" for number in range(SAMPLES)):
            view = rig.scheduler.views[node] = NodeView(name=node, gpus=8)
            rig.controller.core.apply(NodeChanged("fake", view), rig.clock())
            start, used = time.monotonic(), time.process_time()
            assert await rig.post(xid(node)) == 200
            await until(lambda node=node: node in rig.scheduler.out())
            times.append(time.monotonic() - start)
            cpu.append(time.process_time() - used)
            await asyncio.sleep(0.05)
        if body:
            flooder.kill()
        for what, values in (("wall", times), ("controller CPU", cpu)):
            print(f"{name}: {what} median {statistics.median(values) * 1e3:.0f} ms, most {max(values) * 1e3:.0f} ms")
        if not body:
            print(f"counting an 8-GPU report: {counting(rig.controller) * 1e6:.1f} us of CPU")


def counting(controller):
    gpus = [{"index": index, "signals": {"util": 1}, "jobs": [{"id": "1"}]} for index in range(8)]
    report, intake = decode_report(json.dumps({"node": "gpu2", "gpus": gpus})), ReportLimits(controller, 1e9)
    start = time.process_time()
    for _ in range(2000):
        intake._charge(report, controller.core.queries.node_key(report.node), work_of(report))
    return (time.process_time() - start) / 2000


if __name__ == "__main__":
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    for name, body in FLOODS.items():
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(measure(name, body, Path(folder)))
