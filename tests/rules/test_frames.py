"""A frame has the effect of the reports that it stands for."""

import random

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from healthguard.core.rules.engine import RuleEngine
from healthguard.model.allocations import Allocation
from healthguard.model.frames import Frame, FrameIndex
from healthguard.model.report import Job, Report
from healthguard.model.signals import Scope
from healthguard.model.timing import TimingOptions
from tests.rules.rig import START, builtin, gpu, port

NODES, SOURCES, GPUS = ("n1", "n2", "n3"), ("dcgm", "other"), 4
NAMES = {
    Scope.GPU: ("temperature", "util", "ecc_correctable", "pcie_width"),
    Scope.PORT: ("up", "speed"),
    Scope.NODE: ("load",),
}
CHOICES = {"temperature": (50, 95, 96), "util": (0, 0, 0.9), "pcie_width": (16, 16, 8), "up": (1, 1, 0)}


def index_of(scope, source):
    count = {Scope.GPU: GPUS, Scope.PORT: 2, Scope.NODE: 1}[scope]
    return FrameIndex(scope, source, [(node, position) for node in NODES for position in range(count)])


def introduction(rng, node, source, boot):
    jobs = rng.choice([None, [], [Job("1")], [Job("2", standby=True)]])
    gpus = [
        replace(gpu(number, jobs=rng.choice([jobs, jobs, None]), last_xid=rng.choice([None, None, 0, 13])), signals={})
        for number in range(GPUS)
        if rng.random() < 0.95
    ]
    ports = [replace(port(number), signals={}) for number in range(2) if rng.random() < 0.9]
    return Report(node, source=source, boot_id=boot, gpus=gpus, ports=ports, omits_free=source == "dcgm")


def as_reports(frame, latest):
    scope, columns = frame.index.scope, dict(zip(frame.index.subjects, frame.values.T.tolist(), strict=True))
    signals = {
        subject: {name: value for name, value in zip(frame.names, values, strict=True) if value == value}
        for subject, values in columns.items()
    }
    for node in NODES:
        report = latest.get((node, frame.index.source))
        if report and any(values for (name, _), values in signals.items() if name == node):
            parts = {Scope.GPU: report.gpus, Scope.PORT: report.ports, Scope.NODE: []}[scope]
            parts = [replace(part, signals=signals[node, position]) for position, part in enumerate(parts)]
            yield replace(
                report,
                gpus=parts if scope is Scope.GPU else None,
                ports=parts if scope is Scope.PORT else None,
                signals=signals[node, 0] if scope is Scope.NODE else {},
            )


def state(engine, now):
    fleet = engine.fleet
    return msgspec.to_builtins(
        {
            "findings": {case.finding.id: case.finding for case in engine.findings},
            "nodes": [(n.record, n.reported, n.source, [g.jobs for g in n.gpus]) for n in fleet.nodes.values()],
            "values": [table.current(range(table.size), now) for table in fleet.tables.values()],
            "heard": fleet.measured_at.data.tolist(),
        }
    )


@pytest.mark.parametrize("seed", range(8))
def test_frames_and_the_reports_that_they_stand_for_leave_the_same_state(seed):
    rng, timing = random.Random(seed), TimingOptions(interval=60)
    framed, reported = engines = RuleEngine(builtin(), timing, takes_frames=True), RuleEngine(builtin(), timing)
    sources = SOURCES[: 1 + seed % 2]
    indexes = [index_of(scope, source) for source in sources for scope in NAMES]
    latest, boots, quiet, opened = {}, dict.fromkeys(NODES, "b0"), {}, set()
    for step in range(100):
        now = START + step * 60
        for node in NODES:
            if rng.random() < 0.01:
                boots[node] = f"b{step}"
            for source in sources:
                if rng.random() < 0.03:
                    quiet[node, source] = step + rng.randrange(10)
                if step == 0 or rng.random() < 0.06:
                    latest[node, source] = introduction(rng, node, source, boots[node])
                    for engine in engines:
                        engine.ingest(msgspec.json.decode(msgspec.json.encode(latest[node, source]), type=Report), now)
        if seed >= 4 and rng.random() < 0.1:
            name = rng.choice(NODES)
            held = {name: [Allocation(job=Job("9"), node=name, count=1, indexes=(rng.randrange(6),))]}
            for engine in engines:
                for node in engine.fleet.nodes.values():
                    engine.fleet.update(node, schedulers={"slurm": node.name})
                    engine.fleet.touch(node)
                engine.attribution.take_allocations("slurm", held, True, now)
        for index in indexes:
            names = NAMES[index.scope]
            values = np.array([[rng.choice(CHOICES.get(n, (step, step * 9))) for _ in index.subjects] for n in names])
            values = values.astype(float)
            for column, (node, _) in enumerate(index.subjects):
                if quiet.get((node, index.source), -1) >= step or rng.random() < 0.1:
                    values[:, column] = np.nan
                elif rng.random() < 0.1:
                    values[0, column] = np.nan
            frame = Frame(now, index, names, values)
            framed.ingest_frame(frame, now)
            for report in as_reports(frame, latest):
                reported.ingest(report, now)
        for engine in engines:
            engine.advance(now)
        assert state(framed, now) == state(reported, now), step
        opened |= framed.findings.by_id.keys()
    assert opened


def test_a_steady_fleet_repeats_no_report(monkeypatch):
    engine, index = RuleEngine(builtin(), TimingOptions(interval=60), takes_frames=True), index_of(Scope.GPU, "dcgm")
    for node in NODES:
        gpus = [gpu(number, jobs=[Job("1")], last_xid=0) for number in range(GPUS)]
        engine.ingest(Report(node, source="dcgm", gpus=gpus, omits_free=True), START)
    for step in range(1, 20):
        now = START + step * 60
        engine.ingest_frame(Frame(now, index, ["temperature"], np.full((1, 12), 40.0 + step)), now)
        engine.advance(now)
        monkeypatch.setattr(engine, "_take_state", None)
    (values,) = engine.fleet.tables[Scope.GPU].current([11], now)
    assert (values["temperature"], values["allocated"], engine.fleet.find("n3").reported) == (59, 1, now)


def test_frames_need_notice_and_the_shape_of_their_index():
    engine, frame = (
        RuleEngine(builtin(), TimingOptions()),
        Frame(START, index_of(Scope.GPU, "dcgm"), ["util"], np.ones((1, 2))),
    )
    with pytest.raises(RuntimeError, match="takes_frames"):
        engine.ingest_frame(frame, START)
    engine = RuleEngine(builtin(), TimingOptions(), takes_frames=True)
    with pytest.raises(ValueError, match="a column for each"):
        engine.ingest_frame(frame, START)
