"""No report that the wire format admits raises, grows the engine without bound, or spoils what is stored."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from healthguard.core.fleet.records import NodeRecord
from healthguard.core.fleet.table import MAX_SIGNALS
from healthguard.core.rules.ingest.attribution import MAX_JOBS_PER_GPU
from healthguard.core.rules.ingest.identity import MAX_GPUS
from healthguard.core.rules.ingest.reports import MAX_PORTS
from healthguard.model.findings import Finding
from healthguard.model.report import Event, Gpu, Job, Port, Report
from healthguard.model.signals import Scope
from healthguard.policy.rules import Policy
from tests.rules.rig import Rig, builtin, gpu, pci, policy, stored, xid

EXTRA = policy(
    "scope: job, when: gpus > 0",
    "scope: port, when: not up",
    "when: 'slope(temperature[30s]) / util > 0 or lost'",
    "xid: 13, when: not lost, count: 2, within: 1m",
)
POLICY = Policy(builtin().rules + EXTRA.rules)


def some(*values):
    return st.sampled_from(values)


odd = some(0, 1, 1, -1, 0.5, 1e308, 2.0**61, math.nan, math.inf, -math.inf)
signals = st.dictionaries(some("lost", "util", "ecc_correctable", "temperature", "up", "check.a", "?"), odd | st.none())
uuids, addresses, indexes = some(None, "GPU-a", "gpu-A", "b", "\n"), some(None, pci(0), pci(1), "?"), some(None, 0, 1)
gpus = (
    st.tuples(uuids, indexes, addresses)
    .filter(lambda address: address != (None, None, None))
    .flatmap(
        lambda address: st.builds(
            Gpu,
            *map(st.just, address),
            signals=signals,
            jobs=st.none() | st.lists(some(Job("1"), Job("2"), Job("1", "team")), max_size=3),
            last_xid=some(None, 0, 79, -1, 2**70),
            xid_counts=st.none() | st.dictionaries(some(0, 79, -4, 2**70), odd),
        )
    )
)
events = st.builds(
    Event,
    some("xid", "xid", "sxid", "amd", "gpu_reset", "fallen_off_bus", "?"),
    id=some(None, 1, "x"),
    code=some(None, 13, 79, 109, 2**32),
    pci=addresses,
    uuid=uuids,
    index=indexes,
    count=some(1, 2**40),
)
reports = st.builds(
    Report,
    some("n1", "N1.example", "n2"),
    boot_id=some(None, "a", "b"),
    source=some(None, "exporter"),
    signals=signals,
    ports=st.lists(st.builds(Port, some("p", "\n"), signals), max_size=2),
    gpus=st.lists(gpus, max_size=4),
    events=st.lists(events, max_size=3),
    omits_free=st.booleans(),
)


@settings(max_examples=40)
@given(st.lists(st.tuples(some(0, 4, 10, 400), reports), min_size=4, max_size=10), some(None, 10))
def test_odd_reports_leave_the_engine_consistent_and_storable(steps, soak):
    rig = Rig(POLICY, boot_grace=0, soak=soak or 0, offline=soak is None)
    for wait, report in steps:
        rig.now += wait
        rig.engine.ingest(report, rig.now)
        rig.engine.advance(rig.now)
    fleet = rig.engine.fleet
    for case in rig.engine.findings:
        assert fleet.subjects[case.subject.scope][case.subject.row] is case.subject
        assert "\n" not in case.finding.summary
    for finding in rig.changes.findings.values():
        stored(finding, Finding)
    for node in fleet.nodes.values():
        stored(node.record, NodeRecord)
    rig.restart()
    assert rig.engine.next_deadline() <= rig.now


def test_a_gpu_listed_twice_is_one_gpu():
    rig = Rig()
    rig.send(*[Gpu(index=0, signals={"lost": 1})] * 3, *[gpu(1)] * 2)
    assert (len(rig.node.gpus), len(rig.findings)) == (2, 1)


def test_stray_addresses_leave_room_for_real_gpus_and_lose_no_fault():
    rig = Rig()
    rig.log(*(Event("xid", code=45, pci=f"{n + 1:04x}:01:00") for n in range(300)), xid(79, 5))
    rig.send(gpu(lost=1))
    assert rig.rules == ["fatal-xid", "gpu-lost"]


def test_ever_new_names_take_bounded_room():
    rig = Rig(POLICY)
    for turn in range(4):
        names = [f"{turn}-{n}" for n in range(200)]
        rig.send(
            gpu(jobs=[Job(name) for name in names]),
            *(Gpu(uuid=name) for name in names),
            ports=[Port(name, {"up": 1}) for name in names],
            signals={f"check.{name}": 0 for name in names},
            versions=dict.fromkeys(names, "1"),
        )
    tables = rig.engine.fleet.tables
    assert (tables[Scope.GPU].size, tables[Scope.PORT].size) == (MAX_GPUS, MAX_PORTS)
    assert tables[Scope.JOB].size <= 2 * MAX_JOBS_PER_GPU
    assert len(tables[Scope.NODE].series) <= MAX_SIGNALS
    assert len(rig.node.record.versions) < 200
