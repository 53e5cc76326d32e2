import pytest

from healthguard.core.core import Core
from healthguard.core.inputs import DrainAnswered
from healthguard.core.options import CoreOptions, IncidentOptions, PlannerOptions, Quota
from healthguard.model.findings import Severity
from healthguard.model.report import Event, Gpu, Job, Report
from healthguard.model.timing import TimingOptions
from healthguard.policy.compiler import parse_policy
from tests.core.world import FATAL, MINUTE, RULES, World
from tests.incidents.test_routing import TICKET, on

EVICTING = RULES.replace("action: cordon, runbook", "action: evict, runbook")


class Asking(World):
    """Its scheduler is slow: decisions are made between a query and its answer."""

    def __init__(self, hand_over=True, **options):
        super().__init__(incidents=IncidentOptions(hand_over=hand_over), **options)

    def ask(self):
        queries = self.core._remediation.drains.open_queries()
        self.wait(4, step=2)
        for query in queries:
            self.apply(DrainAnswered(query, self.cluster.empty(query.request), self.now))
        self.wait(2)


def test_a_page_becomes_a_ticket_once_its_node_is_out_and_empty():
    world = Asking()
    world.cluster.work = {"gpu1": ["ml/a"]}
    world.xid(FATAL, "gpu1")
    world.ask()
    assert world.firing() and not world.firing("tickets")
    world.cluster.work = {}
    world.ask()
    assert not world.firing() and "now a ticket" in world.firing("tickets")[0].summary
    assert world.out == {"gpu1"} and not world.core._remediation.drains.open_queries()
    world.restart()
    world.xid(FATAL, "gpu1")
    assert world.opened() == 1 and not world.firing()
    world.measure("gpu1", temperature=99)
    assert world.opened() == 2


@pytest.mark.parametrize(
    "options", [{"hand_over": False}, {"max_out": "0"}, {"channels": {"pager": frozenset({Severity.PAGE})}}]
)
def test_the_page_stays_without_the_option_a_place_or_a_ticket_to_take_it(options):
    world = Asking(**options)
    world.xid(FATAL, "gpu1")
    world.ask()
    world.wait(10 * MINUTE)
    assert world.firing()


@pytest.mark.parametrize("policy", [RULES, EVICTING], ids=["cordon", "evict"])
@pytest.mark.parametrize(("jobs", "handed"), [(None, False), ([Job(id="1")], False), ([], True)])
def test_without_an_answer_telemetry_decides_and_unknown_is_not_empty(jobs, handed, policy):
    world = Asking(policy=policy)
    world.xid(FATAL, "gpu1")
    for _ in range(4):
        world.report("gpu1", jobs=jobs)
        world.wait(30)
    assert bool(world.firing()) != handed


def test_the_schedulers_word_outweighs_idle_gpus():
    world = Asking()
    world.cluster.work = {"gpu1": ["ml/a"]}
    world.xid(FATAL, "gpu1")
    for _ in range(20):
        world.report("gpu1", jobs=[])
        world.ask()
    assert world.firing()


def test_events_do_not_keep_old_news_of_idle_gpus_fresh():
    world = Asking()
    world.report("gpu1", jobs=[])
    world.wait(10 * MINUTE)
    for _ in range(4):
        world.xid(FATAL, "gpu1")
        world.wait(30)
    assert world.firing()


def test_a_teams_part_of_a_shared_page_is_not_resolved_before_there_is_a_ticket():
    world = Asking(channels={"a": on("gpu1"), "b": on("gpu2"), "tickets": TICKET})
    world.cluster.work = {"gpu2": ["ml/a"]}
    world.xid(FATAL, "gpu1", "gpu2")
    world.ask()
    world.wait(10 * MINUTE)
    assert world.firing("a") and world.firing("b") and not world.firing("tickets")
    world.cluster.work = {}
    world.ask()
    assert not world.firing("a") and not world.firing("b") and world.firing("tickets")[0].nodes == ["gpu1", "gpu2"]


def test_watching_leaves_an_eviction_alone():
    world = Asking(policy=EVICTING)
    world.cluster.work = {"gpu1": ["ml/a"]}
    world.xid(FATAL, "gpu1")
    drains = world.core._remediation.drains
    (query,) = drains.open_queries()
    world.wait(10, step=2)
    assert query.request.evict and drains.is_open(query) and world.firing()
    world.ask()
    assert "ml/a" in world.cluster.evicted and world.firing()
    for _ in range(4):
        world.ask()
    assert not world.firing() and world.firing("tickets")


def test_in_a_replay_the_page_is_handed_over_when_the_recorded_job_ends():
    options = CoreOptions(
        TimingOptions(boot_grace=0, offline=True),
        PlannerOptions(max_out=Quota.parse("1")),
        incidents=IncidentOptions(hand_over=True),
    )
    core, seen = Core(parse_policy(RULES), options, 0), []
    for now, jobs in enumerate([None, [Job(id="1")], []], start=1):
        events = [Event(code=FATAL, index=0)] if now == 1 else []
        core.apply(Report("gpu1", gpus=[Gpu(uuid="GPU-1", index=0, jobs=jobs)], events=events), now)
        core.step(now)
        seen += [incident.severity for incident in core._incidents.incidents.values()]
    assert seen == [Severity.PAGE, Severity.PAGE, Severity.TICKET] and not core._remediation.drains.open_queries()


def test_a_shared_page_waits_for_its_last_node_and_a_new_fault_pages_meanwhile():
    world = Asking()
    world.cluster.work = {"gpu2": ["ml/a"]}
    world.xid(FATAL, "gpu1", "gpu2")
    world.ask()
    assert world.firing() and not world.firing("tickets")
    world.measure("gpu1", temperature=99)
    assert world.opened() == 2


def test_flapping_after_a_hand_over_is_quiet_and_a_relapse_in_service_is_not():
    world = Asking()
    world.xid(FATAL, "gpu1")
    world.measure("gpu1", temperature=99)
    world.ask()
    world.measure("gpu1")
    world.wait(2 * MINUTE)
    world.measure("gpu1", temperature=99)
    world.measure("gpu1")
    assert world.opened() == 1 and not world.firing()
    world.reboot("gpu1")
    world.wait(30)
    world.xid(FATAL, "gpu1")
    assert world.opened() == 1 and not world.firing()
    world.repair("gpu1")
    assert not world.out
    world.xid(FATAL, "gpu1")
    assert world.opened() == 2 and world.firing()
