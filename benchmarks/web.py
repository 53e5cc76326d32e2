"""The web page and its traces at 16,384 nodes of 8 GPUs: `python -m benchmarks.web [SCREENSHOT]`."""

import asyncio
import json
import logging
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.insides import engine_of
from healthguard.controller.logs import configure_logging
from healthguard.model.signals import Scope
from healthguard.tools.demo.simulation import SimulatedFleet
from tests.clusters.browser import chromium
from tests.controller.rig import running

NODES = 16_384
SICK = 200
FRAMES = 60


async def turns(work):
    """The result, the seconds that it took, and the processor time of the loop's longest turn meanwhile."""
    task, began, longest = asyncio.ensure_future(work), time.perf_counter(), 0.0
    while not task.done():
        before = time.thread_time()
        await asyncio.sleep(0)
        longest = max(longest, time.thread_time() - before)
    return task.result(), time.perf_counter() - began, longest


async def measure(rig):
    controller, fleet = rig.controller, SimulatedFleet(NODES)
    for number, node in enumerate(list(fleet.nodes.values())[:: NODES // SICK]):
        node.forced[number % 8] = {"sm_clock": 1400}
        node.log_xid(number % 8, 79, "GPU has fallen off the bus.")
    for report in fleet.reports(rig.clock(), 10):
        controller.report(report)
    await controller.finish()
    costs, engine = [], engine_of(controller.core)
    for _ in range(FRAMES):
        rig.clock.now += 60
        for column in [engine.fleet.measured_at, engine.fleet.tables[Scope.GPU].measured_at]:
            column.data += 60
        for series in engine.fleet.tables[Scope.GPU].series.values():
            series.stamp.data += 60
        engine.advance(rig.clock())
        began = time.thread_time()
        controller.features["webui"].recent.sample(rig.clock())
        costs.append(time.thread_time() - began)
    size = controller.features["webui"].recent.size
    print(f"traces: {size / 1e6:.0f} MB; a sample of the fleet takes {np.median(costs) * 1e3:.0f} ms")

    async def fetch(path):
        async with rig.client.get(path, raise_for_status=True) as reply:
            return await reply.read()

    for path in ("/v1/fleet/layout", "/v1/fleet", "/v1/fleet?signal=sm_clock", "/v1/nodes/gpu02/trace"):
        await asyncio.sleep(1.1)
        body, took, longest = await turns(fetch(path))
        print(f"{path}: {len(body) / 1e3:.0f} kB in {took * 1e3:.0f} ms; longest turn {longest * 1e3:.0f} ms")
    print(f"a healthy node's plot reaches back {len(json.loads(body)['times']) - 1} samples")
    async with chromium() as browser:
        page = await browser.new_page(viewport={"width": 1600, "height": 1000})
        began = time.perf_counter()
        await page.goto(str(rig.client.make_url("/")))
        await page.get_by_text("131,072 GPUs").wait_for()
        print(f"first picture after {time.perf_counter() - began:.1f} s")
        redraw = """() => { const began = performance.now(), map = document.querySelector(".map");
          for (let turn = 0; turn < 10; turn++) map.dispatchEvent(new Event("scroll"));
          return (performance.now() - began) / 10 }"""
        print(f"a redraw takes {await page.evaluate(redraw):.0f} ms")
        if sys.argv[1:]:
            await page.screenshot(path=sys.argv[1])


async def main():
    configure_logging(as_json=False, level=logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        async with running(Path(folder)) as rig:
            await measure(rig)


if __name__ == "__main__":
    asyncio.run(main())
