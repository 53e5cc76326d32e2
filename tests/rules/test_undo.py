"""What the rule engine does is all or nothing, and an input that failed is judged once when it is sent again."""

import sys
from inspect import CO_GENERATOR
from traceback import walk_stack

import msgspec
import pytest
from msgspec.structs import replace

from healthguard.core.changes import ChangeSet
from healthguard.core.fleet.records import NodeRecord
from healthguard.core.rules import restore, windows
from healthguard.core.rules.engine import RuleEngine
from healthguard.model.allocations import Allocation
from healthguard.model.records import RecordKind, Snapshot
from healthguard.model.report import Event, Job, Report
from healthguard.model.timing import TimingOptions
from tests.rules.rig import START, Rig, gpu, policy, port, xid

RULES = (
    "xid: [79], action: cordon",
    "xid: [13], count: 3, within: 1h, clear: 1h",
    "xid: [31], scope: job, distinct: nodes, count: 2, within: 10m",
    "xid: [31], distinct: jobs, count: 2, within: 1h",
    "when: 'avg(temperature[1m]) > 90', for: 2m, clear: 20s",
    "when: missing, clear: repair",
    "scope: port, when: missing or down",
    "scope: job, when: gpus > 1",
)


class Injected(Exception):
    pass


def report(*gpus, node="n1", boot_id="a", **fields):
    return lambda engine, now: engine.ingest(Report(node, boot_id, gpus=list(gpus) or None, **fields), now)


def on_node(change):
    return lambda engine, now: change(engine, engine.fleet.find("n1"), now)


def allocate(**by_node):
    held = {name: [Allocation(job=Job(job), node=name, count=1, indexes=(0,))] for name, job in by_node.items()}
    return lambda engine, now: engine.attribution.take_allocations("slurm", held, True, now)


def join(engine, now):
    for node in engine.fleet.nodes.values():
        engine.fleet.update(node, schedulers={"slurm": node.name})


def reload(engine, now):
    engine.set_policy(policy(*RULES[:4], "when: 'max(temperature[1m]) > 99'"), now)


STORIES = {
    "events": [
        report(gpu(0, last_xid=0), events=[xid(13, id=1)]),
        report(events=[xid(13, id=1), xid(13, id=2), xid(79, 5, id=3)]),
        report(gpu(0, last_xid=79), events=[xid(13, id=4)]),
        report(gpu(0, last_xid=79, ecc_correctable=5), events=[Event("gpu_reset", id=5, index=0)]),
        report(gpu(0), boot_id="b", versions={"driver": "580"}),
    ],
    "conditions": [
        *[report(gpu(0, temperature=95), gpu(1, temperature=95))] * 7,
        *[report(gpu(0, temperature=50), gpu(1, temperature=95))] * 4,
        reload,
    ],
    "devices": [
        report(gpu(0), gpu(1), ports=[port(0), port(1)], events=[xid(79, 1, id=1)]),
        report(gpu(0), ports=[port(0)]),
        report(gpu(0), replace(gpu(1), uuid="GPU-new"), ports=[port(0)]),
        on_node(lambda engine, node, now: engine.clearer.release(node, now)),
        report(events=[xid(79, id=2)]),
        on_node(restore.retire),
        on_node(lambda engine, node, now: restore.revive(engine, node, now)),
        on_node(restore.forget),
    ],
    "jobs": [
        report(gpu(0)),
        report(gpu(0), node="n2"),
        join,
        allocate(n1="7"),
        report(events=[xid(31, id=1)]),
        allocate(n1="8", n2="8"),
        report(events=[xid(31, id=2)]),
        report(node="n2", events=[xid(31, id=1)]),
        report(node="n2", events=[xid(31, id=2)]),
        allocate(n2="9"),
    ],
}


def owned_state(engine):
    nodes = {key: (node.record, sorted(node.findings)) for key, node in engine.fleet.nodes.items()}
    findings = {active.finding.id: (active.finding, active.subject.name) for active in engine.findings}
    subjects = {scope: sorted(one.name for one in rows.values()) for scope, rows in engine.fleet.subjects.items()}
    return msgspec.json.decode(msgspec.json.encode((nodes, findings, subjects, sorted(engine.findings.timed))))


def changes_window(frame):
    """An exception there empties the window, which the last test covers."""
    return any(outer.f_code.co_name == "_all_rings" for outer, _ in walk_stack(frame.f_back))


def fail_at_each_call(changes, engine, work, now):
    """Fails the work once at each place that calls a function of the core, and then once at its end."""
    before, tried, finished = owned_state(engine), set(), []

    def on_call(frame, event, _):
        code = frame.f_code
        site = code, frame.f_back.f_code, frame.f_back.f_lineno
        is_call = event == "call" and not code.co_flags & CO_GENERATOR
        if is_call and "/healthguard/core/" in code.co_filename and site not in tried and not changes_window(frame):
            tried.add(site)
            raise Injected

    def failing():
        sys.setprofile(on_call)
        try:
            work(engine, now)
        finally:
            sys.setprofile(None)
        finished.append(True)
        raise Injected

    while not finished:
        with pytest.raises(Injected):
            changes.run(failing)
        assert owned_state(engine) == before


def store_timers(engine, now):
    engine.store_timers(now, final=False)


def tell(story, with_failures):
    changes = ChangeSet(Snapshot())
    engine, stored = RuleEngine(policy(*RULES), TimingOptions(interval=30, boot_grace=0), changes), []
    for number, given in enumerate(story):
        now = START + 30 * number
        for work in (given, RuleEngine.advance, store_timers):
            if with_failures:
                fail_at_each_call(changes, engine, work, now)
            changes.run(work, engine, now)
            stored.append(changes.take())
            for (kind, key), record in stored[-1].records.items():
                if kind is RecordKind.NODE and record:
                    assert msgspec.json.decode(record, type=NodeRecord) == engine.fleet.nodes[key].record
    return [({key: one and msgspec.json.decode(one) for key, one in c.records.items()}, c.findings) for c in stored]


@pytest.mark.parametrize("name", STORIES)
def test_an_exception_at_any_call_changes_nothing_that_is_stored(name):
    expected = tell(STORIES[name], with_failures=False)
    assert sum(len(findings) for _, findings in expected) >= 4
    assert tell(STORIES[name], with_failures=True) == expected


def test_a_sample_that_fails_halfway_does_not_bend_an_average(monkeypatch):
    rig = Rig(policy("when: 'avg(temperature[1m]) < 49'"), boot_grace=0)
    rig.run(60, gpu(temperature=50))
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(windows, "_or_zero", None)
        rig.run(10, gpu(temperature=50))
    rig.run(60, gpu(temperature=50))
    assert rig.findings == []
