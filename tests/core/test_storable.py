"""All that the core builds from valid inputs can be stored and read back."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import inspect

from healthguard.core.inputs import JobsListed, NodeChanged
from healthguard.core.options import GroupLimit, IncidentOptions, Quota, Racks
from healthguard.core.recovery import RECORD_TYPES
from healthguard.model.allocations import Allocation
from healthguard.model.findings import Finding
from healthguard.model.messages import Delivery
from healthguard.model.records import RecordKind
from healthguard.model.report import MAX_TEXT, Event, Gpu, Job, Report, storable
from healthguard.model.scheduling import NodeView
from tests.core.cluster import Cluster
from tests.core.world import FATAL, World, names

LONG = "j" * 509


@pytest.mark.parametrize("from_scheduler", [False, True])
def test_a_long_job_id_under_a_second_scheduler_still_pages_and_survives_a_restart(from_scheduler):
    world = World(Cluster("slurm", ["other"]), Cluster("slurm-2", names(2)))
    world.apply(JobsListed("slurm-2", {}, True))
    for node, job in zip(names(2), (Job(f"{LONG}1"), Job(f"{LONG}2")), strict=True):
        world.apply(Report(node, gpus=[Gpu(index=0, jobs=None if from_scheduler else [job])]))
        if from_scheduler:
            held = Allocation(node=node, job=Job(job.id, name="n" * 1024, user="\udcff"), count=1)
            world.apply(JobsListed("slurm-2", {node: [held]}, False))
    world.xid(FATAL, "gpu1", "gpu2")
    world.wait(10)
    assert world.out == {"gpu1", "gpu2"} and world.firing()
    world.restart()
    stored = [msgspec.json.decode(one, type=Finding) for one in world.store.findings.values()]
    assert len({job.id for finding in stored for job in finding.evidence.jobs}) == 2
    assert world.out == {"gpu1", "gpu2"}


texts = st.builds(str.__mul__, st.text(st.characters(), max_size=4), st.sampled_from([1, 128, 129, 600]))


@given(texts, texts, texts, texts, texts)
def test_any_job_can_be_made_storable(job_id, team, user, name, pod):
    job = storable(Job(job_id, team, user, name, pod))
    assert msgspec.json.decode(msgspec.json.encode(job), type=Job) == job == storable(job)


def test_a_job_that_fits_is_not_changed():
    job = Job("é" * MAX_TEXT, name="train")
    assert storable(job) is job


def limited_structs(info, holder=None, seen=()):
    """The names of the Structs inside a type that have a field with a limit, such as a greatest length."""
    if isinstance(info, inspect.StructType):
        for field in info.fields if info.cls not in seen else ():
            yield from limited_structs(field.type, info.cls.__name__, (*seen, info.cls))
        return
    limits = ("min_length", "max_length", "pattern", "ge", "gt", "le", "lt", "multiple_of")
    if any(getattr(info, name, None) is not None for name in limits):
        yield holder
    for value in msgspec.structs.astuple(info):
        for inner in value if isinstance(value, tuple) else (value,):
            if isinstance(inner, inspect.Type):
                yield from limited_structs(inner, holder, seen)


def test_no_other_stored_type_has_a_limit_that_the_core_could_break():
    """msgspec checks limits only when it decodes. Jobs go through `storable`. Offers come from a decoded report."""
    types = [Finding, Delivery, *(record_type for _, _, record_type in RECORD_TYPES)]
    assert {name for one in types for name in limited_structs(inspect.type_info(one))} == {"Job", "Offers"}


def test_a_slurm_feature_that_is_not_utf8_can_name_a_group_and_a_rack():
    limit = GroupLimit("rack", Quota.parse("1"), feature="rack*")
    world = World(Cluster("slurm", []), per_group=(limit,), incidents=IncidentOptions(Racks(feature="rack*")))
    world.apply(NodeChanged("slurm", NodeView(name="gpu1", gpus=1, features=("rack\udcff",))))
    world.apply(Report("gpu1", events=[Event(code=FATAL, index=0)]))
    changes = world.core.step(world.now).changes
    assert changes.deliveries and b"rack?" in changes.records[RecordKind.NODE, "gpu1"]
