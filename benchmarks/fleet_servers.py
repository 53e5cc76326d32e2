"""The two servers of `benchmarks.fleet`: the controller with full windows, and the baseline that discards posts."""

import itertools
import sys
import time
from pathlib import Path

import numpy as np
from aiohttp import web

from benchmarks.fleet_load import INTERVAL, NAMES, PARTS, body_of, template, values
from benchmarks.insides import engine_of, unstored_records
from healthguard.adapters.formats.reports import decode_report

WRITE_EVERY = 24
"""Steps: often enough that no value goes stale."""
TRACED = 150
"""Steps: more than the web page's traces have room for in a large fleet."""
STORED_AT_ONCE = 256


def fill(controller, nodes, fabric, go):
    """Gives the engine the past of its longest window, on a virtual clock that ends now.

    Hours of reports would take most of an hour. So each node sends one, and later values are written to the tables.
    Each window is sampled at every step within its reach, and no rule is judged. It goes on until `go()` is true.
    """
    engine = engine_of(controller.core)
    fleet, timing = engine.fleet, engine.timing
    steps = round(max(one.seconds for scope in NAMES for one in engine.conditions[scope].windows) / INTERVAL)
    start = (timing.step(controller.clock()) - steps - 1) * INTERVAL
    text = template(start, fabric)
    for number in range(nodes):
        engine.ingest(decode_report(body_of(number, text)), start)
        if number % 256 == 255 or number == nodes - 1:
            engine.advance(start)
    for step in itertools.count(1):
        now = start + step * INTERVAL
        while now > controller.clock():
            if go():
                return
            time.sleep(0.1)
        for scope, conditions in engine.conditions.items():
            reaching = [one for key, one in conditions.histories.items() if key.seconds >= (steps - step) * INTERVAL]
            for history in reaching:
                history.turn(timing.step(now))
            if scope in NAMES and conditions.table.size and step % WRITE_EVERY == 0:
                _write(fleet.tables[scope], now)
            for history in reaching:
                history.sample(timing.step(now), now)
        fleet.measured_at.data[:] = now
        if step > steps - TRACED:
            controller.features["webui"].recent.sample(now)


def _write(table, now):
    """Each node's values have a time of their own, as they would from reports."""
    for rows in np.array_split(np.arange(table.size), 16):
        stamps = now - INTERVAL * (1 - rows // PARTS * PARTS / table.size)
        sources = np.full(len(rows), table.number_of("agent"), np.int16)
        table.write(rows, NAMES[table.scope], values(table.scope, len(rows), now), stamps, sources)
    table.take_written()


def run_controller(nodes, fabric, go, arguments):
    """The real command, whose controller is filled as it is made. It starts to listen once the file `go` exists."""
    from healthguard.cli.main import main
    from healthguard.controller import service
    from healthguard.features import base

    class Filled(service.Controller):
        def __init__(self, *parts):
            super().__init__(*parts)
            self.unstored = {}

        def decide(self, judge=True):
            """The filled nodes' records are stored a few at a time, as they would have been when they came."""
            if self.unstored is not None:
                waiting = unstored_records(self.core)
                self.unstored |= {key: waiting.pop(key) for key in list(waiting) if key[0] == "node"}
                batch = [self.unstored.popitem() for _ in range(min(STORED_AT_ONCE, len(self.unstored)))]
                waiting.update(batch)
                if not batch and self.core.queries.budget().managed and self.reports:
                    self.unstored = None
            super().decide(judge)

    def install_and_fill(controller, *setup, install=base.install_features):
        install(controller, *setup)
        fill(controller, nodes, fabric, go.exists)

    service.Controller, base.install_features, sys.argv[1:] = Filled, install_and_fill, arguments
    main()


def run_baseline(port):
    async def discard(request):
        await request.read()
        return web.Response(body=b"{}", content_type="application/json")

    application = web.Application()
    application.router.add_post("/v1/reports", discard)
    web.run_app(application, host="127.0.0.1", port=port, access_log=None, backlog=4096)


if __name__ == "__main__":
    if sys.argv[1] == "baseline":
        run_baseline(int(sys.argv[2]))
    else:
        run_controller(int(sys.argv[2]), sys.argv[3] == "True", Path(sys.argv[4]), sys.argv[sys.argv.index("run") :])
