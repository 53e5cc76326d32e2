"""The short way for a repeated list of GPUs leaves an engine as the long way does."""

import random

import msgspec
import pytest
from msgspec.structs import replace

from healthguard.config.policies import load_policy
from healthguard.core.fleet.records import NodeRecord
from healthguard.core.rules.engine import RuleEngine
from healthguard.core.rules.ingest.report_cache import ReportCache
from healthguard.model.report import Event, Gpu, Job, MigSlice, Process, Report
from healthguard.model.signals import Scope
from healthguard.model.timing import TimingOptions

POLICY = load_policy([])
START = 1_800_000_000.0
CHANGES = [
    {"jobs": None},
    {"jobs": []},
    {"jobs": [Job("other", team="speech")]},
    {"uuid": "GPU-new"},
    {"uuid": None},
    {"pci": "00000000:0A:00.0"},
    {"index": 7},
    {"vbios": "2"},
    {"vbios": None, "processes": None},
    {"mig": [MigSlice(1)]},
    {"last_xid": 79},
    {"xid_counts": {31: 2}},
    {"model": "\ud800"},
]


def gpu(index):
    return Gpu(f"GPU-{index}", index, f"0000:0{index}:00", "H100", jobs=[Job("1")], vbios="1", processes=[])


def reports(chance):
    now = START
    for number in range(160):
        if number % 20 == 0:
            report = Report(f"gpu{number}", "boot", source="agent", gpus=[gpu(index) for index in range(3)])
        now += 400 if chance.random() < 0.02 else 10
        gpus, once, place = list(report.gpus), {}, chance.randrange(len(report.gpus))
        match chance.randrange(40):
            case 0 | 1 | 2:
                gpus[place] = replace(gpus[place], **chance.choice(CHANGES))
            case 3:
                gpus = [gpu(index) for index in range(chance.choice([2, 3]))]
            case 4:
                report = replace(report, boot_id=str(now))
            case 5:
                once = {"source": "exporter", "omits_free": True, "gpus": [replace(gpu(0), jobs=[Job("pod")])]}
            case 6:
                once = {"events": [Event(code=79, pci="0000:01:00")]}
        report = replace(report, gpus=gpus)
        read = [
            replace(
                one,
                signals={"util": chance.choice([None, chance.random()]), "temperature": chance.randrange(50, 70)},
                processes=None if one.processes is None else [Process(chance.randrange(9))],
            )
            for one in gpus
        ]
        yield now, replace(report, **{"gpus": read} | once)


def states(seed):
    engine = RuleEngine(POLICY, TimingOptions())
    for now, report in reports(random.Random(seed)):
        node = engine.ingest(report, now)
        engine.advance(now)
        slots = [
            (one.jobs, one.jobs_by_source, one.processes, one.mig, one.details_source, one.index_seen_at)
            for one in node.gpus
        ]
        values = engine.fleet.tables[Scope.GPU].current([one.row for one in node.gpus], now)
        yield repr(
            (
                node.record,
                node.device_lists,
                slots,
                values,
                [(case.rule.name, case.subject.name) for case in engine.findings],
            )
        )


@pytest.mark.parametrize("seed", range(6))
def test_a_repeat_comes_to_the_same_as_the_long_way(seed, monkeypatch):
    repeat, taken = ReportCache.get, []
    monkeypatch.setattr(ReportCache, "get", lambda *given: taken.append(repeat(*given)) or taken[-1])
    short = list(states(seed))
    monkeypatch.setattr(ReportCache, "get", lambda *given: None)
    assert any(taken) and not all(taken)
    assert short == list(states(seed))


def test_gpus_that_share_their_records_parts_still_change_alone():
    engine = RuleEngine(POLICY, TimingOptions())
    gpus = [replace(gpu(index), signals={"nvlinks_up": 18}) for index in range(2)]
    one, other = (engine.ingest(Report(name, gpus=gpus), START) for name in ("gpu1", "gpu2"))
    engine.advance(START)
    assert one.gpus[0].record.baselines is other.gpus[1].record.baselines
    before = msgspec.json.encode(other.record)
    wider = [replace(gpus[0], signals={"nvlinks_up": 20}), gpus[1]]
    engine.ingest(Report("gpu1", gpus=wider, events=[Event(code=code, index=0) for code in (13, 31, 79)]), START + 10)
    engine.advance(START + 10)
    assert one.gpus[0].record.log_lead and one.gpus[0].record.baselines["nvlinks_down"].best == 20
    assert msgspec.json.encode(other.record) == before
    assert msgspec.json.decode(msgspec.json.encode(one.record), type=NodeRecord) == one.record
