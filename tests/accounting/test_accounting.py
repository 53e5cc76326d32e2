import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from healthguard.config.settings import load_config
from healthguard.core.fleet.records import GpuRecord
from healthguard.core.fleet.subjects import GpuSubject
from healthguard.core.queries.columns import split_of
from healthguard.features.base import FeatureSetup
from healthguard.features.usage.buckets import MAX_TEAMS, Measure, UsageBuckets
from healthguard.features.usage.capacity import UsageOptions
from healthguard.features.usage.mfu import mfu, peak_flops
from healthguard.features.usage.query import team_usage
from healthguard.features.usage.route import UsageFeature
from healthguard.model.allocations import PendingJob
from healthguard.model.durations import read_moment
from healthguard.model.errors import InputError, UserError
from healthguard.model.findings import GpuIdentity
from healthguard.model.records import RecordKind
from healthguard.model.report import Gpu, Job, MigSlice, Report
from healthguard.model.samples import JobReport
from tests.core.world import DAY, FATAL, HOUR, MINUTE, RULES, World

POLICY = f"""{RULES}
  - {{name: stranded-allocation, when: allocated and util < 0.01, for: 1h, severity: ticket}}
  - {{name: hung-job, when: util > 0.9 and sm_active < 0.05, for: 10m, severity: ticket}}
"""
H100 = "NVIDIA H100 80GB HBM3"
BUSY = {"util": 1, "sm_active": 0.5}
VISION, SPEECH = Job("1", "vision"), Job("2", "speech")


class AccountedWorld(World):
    """It also stands in for the controller of a `UsageFeature`."""

    config = None

    def start(self, *arguments, **options):
        self.usage, self.job_reconcilers = None, {"k8s": SimpleNamespace(pending=[])}
        super().start(*arguments, **options)
        self.committer = SimpleNamespace(add=lambda changes: self.store.commit(changes))
        self.usage = UsageFeature(self, FeatureSetup(self.config, self.store.records))

    def settle(self, *arguments, **options):
        super().settle(*arguments, **options)
        if self.usage:
            self.usage.sample(self.now)
            super().settle(*arguments, **options)

    def clock(self):
        return self.now


@pytest.fixture
def world():
    return AccountedWorld(policy=POLICY)


@pytest.fixture
def config(tmp_path):
    def load(text):
        (tmp_path / "config.yaml").write_text(text)
        return load_config(tmp_path / "config.yaml")

    return load


def run(world, minutes, *gpus, own=None):
    """Each GPU of gpu1 is its jobs and its signals. `own` is job 1's signals."""
    cards = [
        Gpu("GPU-gpu1" + "x" * at, at, model=H100, jobs=list(jobs), signals=signals)
        for at, (jobs, signals) in enumerate(gpus)
    ]
    for _ in range(minutes):
        world.now += MINUTE
        world.core.apply(Report("gpu1", gpus=cards), world.now)
        if own:
            world.core._engine.ingest_job(JobReport("1", own), world.now)
        world.settle()


def usage(world):
    return team_usage(world.usage.accountant, world.now - DAY, world.now, world.now)


def teams(world):
    return {one.team: one for one in usage(world).teams}


def test_unknown_activity_is_neither_idle_nor_util(world):
    run(world, 60, ([VISION], BUSY), ([VISION], {"util": 1}), ([SPEECH], {"util": 1}), ([], BUSY))
    vision, speech = teams(world)["vision"], teams(world)["speech"]
    assert (vision.allocated, vision.effective, vision.measured, vision.allocated_gpu_hours) == (2, 0.5, 0.5, 2)
    assert (speech.allocated, speech.effective, speech.measured) == (1, None, 0)


def test_a_gpu_follows_its_jobs_and_counts_once(world):
    run(world, 30, ([VISION], BUSY))
    run(world, 60, ([VISION, SPEECH], BUSY))
    run(world, 30, ([], BUSY))
    assert {name: one.allocated_gpu_hours for name, one in teams(world).items()} == {"vision": 1, "speech": 0.5}
    assert teams(world)["speech"].effective_gpu_hours == 0.25


def slot(jobs, mig):
    return GpuSubject(None, 0, GpuRecord(identity=GpuIdentity("a")), jobs=jobs, mig=mig)


SLICES = [MigSlice(1, profile="3g.40gb"), MigSlice(2, profile="2g.20gb"), MigSlice(3, profile="2g.20gb")]


def test_slices_weigh_by_their_profile():
    jobs = [Job("1", "a", instance=1), Job("2", "b", instance=2)]
    assert dict(split_of(slot(jobs, SLICES))) == approx({"a": 3 / 7, "b": 2 / 7})


@given(st.lists(st.tuples(st.sampled_from(["a", "b", None]), st.sampled_from([None, 1, 2, 3, 4]))), st.booleans())
def test_shares_never_exceed_the_gpu(holders, known):
    jobs = [Job(str(at), team, instance=instance) for at, (team, instance) in enumerate(holders)]
    assert sum(share for _, share in split_of(slot(jobs, SLICES if known else None))) <= 1 + 1e-9


def test_stranded_time_starts_when_the_gpu_fell_idle_and_counts_once_across_a_restart(world):
    run(world, 10, ([VISION], BUSY))
    run(world, 55, ([VISION], {"util": 0}))
    assert teams(world)["vision"].stranded_gpu_hours == 0
    run(world, 35, ([VISION], {"util": 0}))
    world.restart()
    run(world, 30, ([VISION], {"util": 0}))
    run(world, 20, ([VISION], BUSY))
    assert teams(world)["vision"].stranded_gpu_hours == approx(2, abs=0.04)


def test_a_hung_job_is_lost_time(world):
    run(world, 30, ([VISION], {"util": 1, "sm_active": 0.02}))
    run(world, 20, ([VISION], BUSY))
    assert teams(world)["vision"].lost_gpu_hours == approx(0.5, abs=0.04)


@pytest.mark.parametrize(("hit", "team"), [([VISION], "vision"), ([], None)])
def test_idle_gpus_of_a_node_that_is_out_are_charged_to_the_team_that_was_hit(world, hit, team):
    run(world, 2, (hit, BUSY), ([SPEECH], BUSY), ([], {"util": 0}))
    world.xid(FATAL, "gpu1")
    run(world, 30, ([], {"util": 0}), ([SPEECH], BUSY), ([], {"util": 0}))
    assert {name: one.lost_gpu_hours for name, one in teams(world).items()} == {team: 1, "speech": 0}


@pytest.mark.parametrize("restart", [True, False])
def test_downtime_is_not_counted(world, restart):
    run(world, 30, ([VISION], BUSY))
    world.now += 5 * HOUR
    if restart:
        world.restart()
    world.settle()
    run(world, 30, ([VISION], BUSY))
    assert (usage(world).covered_seconds, teams(world)["vision"].allocated_gpu_hours) == (HOUR, 1)


def test_buckets_are_written_every_few_minutes(world):
    written = set()
    for _ in range(20):
        run(world, 1, ([VISION], BUSY))
        written.add(repr(world.store.records.get(RecordKind.USAGE)))
    assert len(written - {"None"}) == 4


def test_buckets_stay_bounded_and_keep_their_sums():
    buckets = UsageBuckets()
    for start in range(0, 500 * DAY, DAY):
        buckets.cover(start, start + DAY)
        buckets.add(Measure.ALLOCATED, {"a": 2}, start, start + DAY)
        buckets.fold(start + DAY)
    assert len(buckets.kept) <= 15 * 24 + 400
    start, _, covered, sums = buckets.total(400.5 * DAY, 500 * DAY)
    assert (start, covered, sums["a"][Measure.ALLOCATED]) == (400 * DAY, 100 * DAY, 200 * DAY)
    buckets.add(Measure.LOST, {str(number): 1 for number in range(900)}, 500 * DAY - 1, 500 * DAY)
    sums = buckets.total(500 * DAY - 1, 500 * DAY)[3]
    assert (len(sums), sum(one[Measure.LOST] for one in sums.values())) == (MAX_TEAMS + 1, 900)


def test_metrics_name_a_bounded_number_of_teams(world):
    run(world, 2, *(([Job(f"{at}{side}", f"t{at}{side}") for side in "abcdefghij"], BUSY) for at in range(8)))
    families = {family.name: family.samples for family in world.usage.collect()}
    allocated = {one.labels["team"]: one.value for one in families["healthguard_team_gpus_allocated"]}
    assert (len(allocated), allocated["other"], sum(allocated.values())) == approx((51, 3, 8))


def test_a_job_that_states_its_size_has_an_mfu(world):
    run(world, 5, ([VISION], BUSY), ([VISION], BUSY), own={"parameters": 7e9, "tokens_per_second": 20_000})
    expected = approx(6 * 7e9 * 20_000 / (2 * 989e12), abs=1e-4)
    assert [teams(world)["vision"].mfu, *(job.mfu for job in usage(world).jobs)] == [expected, expected]


@pytest.mark.parametrize(
    ("model", "tflops"), [("NVIDIA A100-SXM4-80GB", 312), ("NVIDIA H100 PCIe", 756), ("NVIDIA A10", 125), ("L40S", 362)]
)
def test_peaks_go_by_whole_words(model, tflops):
    assert peak_flops(model) == tflops * 1e12


def test_an_unknown_model_has_no_mfu_until_it_is_configured():
    assert mfu(1e9, 1000, [H100, "RTX A1000"]) is None
    assert mfu(1e9, 1000, ["RTX A1000"], {"a1000": 12}) == 0.5


def test_a_team_at_its_quota_is_told_to_its_capacity_route_alone(world, config):
    world.config = config("""
teams: {vision: {gpus: 1}, speech: {gpus: 2}}
notify:
  - {type: webhook, name: planning, url: "http://a.example", capacity: true}
  - {type: webhook, name: both, url: "http://b.example", capacity: true, severity: page, match: {team: speech}}
  - {type: webhook, name: desk, url: "http://c.example"}
""")
    options = world.config.options()
    assert options.channels.keys() == {"both", "desk"}
    world.options = replace(world.options, channels=options.channels)
    held = ([VISION], BUSY), ([SPEECH], BUSY)
    for minutes, told in ((9, 0), (20, 1), (3, 2)):
        world.restart()
        world.job_reconcilers["k8s"].pending = [PendingJob("vision", 8, 1), PendingJob("speech", 8, 1)]
        run(world, minutes, *held)
        assert len(world.sent) == told
    assert (teams(world)["vision"].at_quota, teams(world)["vision"].pending) == (True, 8)
    assert "team vision is at its quota: it holds 1 of the 1 GPUs" in world.firing("planning")[0].summary
    world.job_reconcilers["k8s"].pending = []
    run(world, 7, *held)
    assert world.alerts("planning") == (1, {})
    assert {delivery.channel for delivery in world.sent} == {"planning"}
    world.xid(FATAL, "gpu2")
    assert (world.opened("planning"), world.opened("desk")) == (1, 1)


@pytest.mark.parametrize("text", ["teams: {a: {gpus: -1}}", "teams: {a: {gpus: .nan}}", "usage: {peak_tflops: {a: 0}}"])
def test_mistakes_are_refused_with_their_line(config, text):
    with pytest.raises(InputError, match=r"config.yaml:1"):
        config(text)


def test_the_manuals_example_loads(config):
    (example,) = re.findall(r"```yaml\n(.*?)```", (Path(__file__).parents[2] / "docs/usage.md").read_text(), re.DOTALL)
    assert UsageOptions.of(config(example)).owned == {"vision": 64}


@given(st.text() | st.from_regex(r"[0-9]{4}-[0-9T:+Z-]{0,20}", fullmatch=True))
def test_any_text_is_a_moment_or_a_clear_error(text):
    try:
        assert read_moment("from", text, 1e9) >= 0
    except UserError as error:
        assert "'from' cannot be" in str(error)
