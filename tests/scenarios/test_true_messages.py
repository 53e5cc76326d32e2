"""Messages, `status` and `explain` say what the schedulers show and what was really done, under one key."""

import pytest

from healthguard.core.inputs import JobsListed, PageRefused, SchedulerFailed
from healthguard.core.options import IncidentOptions, Mode
from healthguard.features.explain.query import AdapterErrors, explain
from healthguard.features.job.query import job_view
from healthguard.features.webui.fleet_map import MapLayout, MapState, NodeFlag
from healthguard.model.allocations import Allocation
from healthguard.model.findings import Severity
from healthguard.model.hosts import HostSet
from healthguard.model.report import Gpu, Job, Report
from healthguard.model.routes import Route
from healthguard.model.selector import Selector
from healthguard.model.status import Standing
from tests.core import test_attribution
from tests.core.cluster import Cluster
from tests.core.operating import operate
from tests.core.world import CHANNELS, FATAL, HOUR, MINUTE, WORN, World, names
from tests.remediation.rig import BUDGET, CLEARING, NARROW, PATIENT, RESETTABLE, Site

PAGE, TICKET = frozenset({Severity.PAGE}), frozenset({Severity.TICKET})
EVERY_ROUTE = CHANNELS | {
    "both": PAGE | TICKET,
    "team pager": Route(PAGE, match=Selector(nodes=HostSet("gpu1"))),
    "team tickets": Route(TICKET, match=Selector(nodes=HostSet("gpu1"))),
}


def verdict(world, name="gpu1"):
    return explain(world.core, world.core.queries.find_node(name, world.now), [], AdapterErrors(), world.now).verdict


def everywhere(world, name="gpu1"):
    return [world.firing()[0].actions[name], world.status()[name].outcome, verdict(world, name)]


def flags(world, name="gpu1"):
    layout, state = MapLayout(), MapState()
    list(layout.fill(world.core.queries))
    list(state.fill(world.core.queries, layout, world.now))
    return state.nodes[layout.keys.index(name)] & (NodeFlag.OUT | NodeFlag.NOT_OUT)


def story(world, channel):
    """How many keys the notifier has seen, and how many resolves."""
    messages = world.messages(channel)
    return len({one.key for one in messages}), sum(one.status == "resolved" for one in messages)


def test_a_job_id_of_510_characters_under_a_second_scheduler_pages_and_is_found_by_its_full_id():
    world, job_id = World(Cluster("slurm", ["other"]), Cluster("slurm-2", names(2))), "j" * 510
    world.apply(Report("gpu1", gpus=[Gpu(index=0)]))
    world.apply(JobsListed("slurm-2", {"gpu1": [Allocation(node="gpu1", job=Job(job_id), count=1)]}, True))
    world.xid(FATAL, "gpu1")
    assert world.out == {"gpu1"}
    (job,) = world.firing()[0].findings[0].evidence.jobs
    for name in (job_id, f"slurm-2:{job_id}", job.id):
        assert job_view(world.core.queries, name, world.now).id == job.id


class TestEndedWork:
    @pytest.mark.parametrize("restart", [False, True])
    def test_an_eviction_is_told_with_the_work_that_it_ended(self, restart):
        site = Site()
        site.cluster.work = {"gpu1": ["ml/a", "ml/b"]}
        site.xid(CLEARING, "gpu1")
        assert "is to be ended" in site.firing()[0].summary
        site.wait(MINUTE)
        sent = len(site.sent)
        if restart:
            site.restart()
            site.wait(2 * MINUTE)
        assert all("ork that healthguard ended: ml/a, ml/b" in text for text in everywhere(site))
        assert len(site.sent) == sent and not any("goes on" in one.message.summary for one in site.sent)

    def test_blocked_work_is_not_called_ended_even_when_it_ends_by_itself(self):
        site = Site()
        site.cluster.work, site.cluster.protected = {"gpu1": ["ml/a", "ml/b"]}, {"ml/b": BUDGET}
        site.xid(CLEARING, "gpu1")
        site.wait(2 * MINUTE)
        assert all(f"ended: ml/a; work that was NOT ended: ml/b ({BUDGET})" in text for text in everywhere(site))
        site.cluster.work = {}
        site.wait(2 * MINUTE)
        assert not any("ml/b" in text for text in everywhere(site))

    def test_work_on_other_gpus_is_said_to_be_left(self):
        site = Site()
        site.cluster.work, site.agents["gpu1"].jobs = {"gpu1": ["ml/a", "ml/b"]}, ["ml/a"]
        site.xid(NARROW, "gpu1")
        site.wait(2 * MINUTE)
        assert all("ended: ml/a; other work was left running" in text for text in everywhere(site))

    @pytest.mark.parametrize(
        ("options", "words"),
        [
            ({"life": {"max_disrupting": 0}}, "NOT ended yet: the eviction waits for a place under max_disrupting"),
            ({"max_out": "0"}, "no work was ended"),
            ({"mode": Mode.NOTIFY}, "no work was ended"),
        ],
    )
    def test_an_eviction_that_does_not_start_says_so(self, options, words):
        site = Site(**options)
        site.cluster.work = {"gpu1": ["ml/a"]}
        site.xid(CLEARING, "gpu1")
        site.wait(2 * MINUTE)
        assert not site.cluster.evicted and all(words in text for text in everywhere(site)[:2])

    def test_an_ended_job_is_told_in_an_update_and_in_the_resolve(self):
        site = test_attribution.Site()
        site.hold(test_attribution.on(0))
        site.run(35 * MINUTE)
        assert site.ended == ["7"] and "healthguard ended job 7" in site.firing("tickets")[0].summary
        site.restart()
        assert "healthguard ended job 7" in site.status()["gpu1"].outcome and "ended job 7" in verdict(site)
        site.hold()
        site.run(HOUR)
        assert not site.firing("tickets") and "healthguard ended job 7" in site.messages("tickets")[-1].summary

    def test_a_reboot_that_we_made_is_told(self):
        site = Site()
        site.agents["gpu1"].failing = {"reset"}
        site.xid(PATIENT, "gpu1")
        site.wait(90)
        summary = site.firing("tickets")[0].summary
        assert "reset (failed), reboot (done)" in summary and "goes on" not in summary


class TestWhatSchedulersShow:
    def assert_not_out(self, world, words):
        page, outcome, explained = everywhere(world)
        assert all("should be out and is not" in text and words in text for text in (page, outcome))
        assert "NOT" in explained or "PARTLY" in explained
        assert world.status()["gpu1"].standing is Standing.NOT_OUT and flags(world) == NodeFlag.NOT_OUT
        assert world.core.queries.standings() == {Standing.NOT_OUT: 1}

    def test_an_ordinary_cordon_is_one_message(self):
        world = World()
        world.xid(FATAL, "gpu1")
        world.wait(HOUR)
        assert len(world.sent) == 1 and flags(world) == NodeFlag.OUT
        assert "shown so by k8s" in world.status()["gpu1"].outcome

    @pytest.mark.parametrize("listed", [False, True], ids=["at the first start", "later"])
    def test_the_first_page_says_that_the_scheduler_is_down(self, listed):
        world = World(listed=listed)
        world.cluster.failing = True
        world.apply(SchedulerFailed("k8s", "no route to it"))
        world.xid(FATAL, "gpu1")
        self.assert_not_out(world, "no route to it")
        world.cluster.failing = False
        world.list_nodes()
        world.wait(10, step=1)
        assert "shown so by k8s" in world.firing()[0].summary and story(world, "pager") == (1, 0)

    @pytest.mark.parametrize(("fault", "within", "words"), [("failing", 3, "refused"), ("slow", 12, "taken effect")])
    def test_a_page_is_corrected_within_seconds(self, fault, within, words):
        world = World()
        setattr(world.cluster, fault, True)
        world.xid(FATAL, "gpu1")
        world.wait(within, step=1)
        self.assert_not_out(world, words)

    def test_one_of_two_schedulers_is_not_enough(self):
        world = World(Cluster("k8s", names(3)), Cluster("slurm", names(3), drains=True))
        world.clusters[1].failing = True
        world.xid(FATAL, "gpu1")
        world.wait(10)
        self.assert_not_out(world, "except in k8s; NOT yet changed in slurm")

    @pytest.mark.parametrize(
        ("options", "words"),
        [({"mode": Mode.NOTIFY}, "mode notify"), ({"enforce_on": Selector(nodes=HostSet("gpu2"))}, "enforce_on")],
    )
    def test_a_node_that_we_may_not_touch_is_not_out(self, options, words):
        world = World(**options)
        world.xid(FATAL, "gpu1")
        self.assert_not_out(world, words)

    def test_a_shared_page_names_the_nodes_that_are_not_out(self):
        world = World(max_out="6")
        world.xid(FATAL, "gpu1")
        world.cluster.failing = True
        world.xid(FATAL, "gpu2", "gpu3")
        world.wait(10, step=1)
        assert "Should be out, and NOT out: gpu[2-3]." in world.firing()[0].summary

    def test_a_large_page_is_corrected_for_a_node_that_it_does_not_list(self):
        world = World(Cluster("k8s", names(60)), max_out="60")
        world.xid(FATAL, *names(59))
        world.wait(5 * MINUTE)
        assert len(world.sent) == 1 and world.firing()[0].omitted == "9 of the 59 findings"
        world.cluster.slow = True
        world.xid(FATAL, "gpu60")
        world.wait(20, step=1)
        assert "NOT out: gpu60." in world.firing()[0].summary

    def test_the_limits_page_names_the_holds_that_fill_it(self):
        world = World(max_out="1")
        operate(world, "hold", "gpu2")
        world.xid(FATAL, "gpu1")
        assert "holds use 1 of its places (gpu2)" in world.firing()[0].summary

    @pytest.mark.parametrize("channel", ["pager", "team pager"])
    def test_a_release_from_outside_is_told_while_other_nodes_keep_the_page_open(self, channel):
        world = World(channels=EVERY_ROUTE)
        world.xid(FATAL, "gpu1", "gpu2")
        world.cluster.uncordon("gpu1")
        world.wait(5, step=1)
        assert "gpu1 was released from outside" in world.firing(channel)[0].summary

    def test_someone_elses_drain_counts_and_is_named(self):
        world = World(Cluster("slurm", names(3), drains=True), mode=Mode.NOTIFY)
        world.cluster.cordon("gpu1", "cables")
        world.xid(FATAL, "gpu1")
        assert "out of service under someone else's cordon or drain in slurm" in world.firing()[0].summary

    def test_a_release_says_when_the_node_stays_out(self):
        world = World()
        world.xid(FATAL, "gpu1")
        world.cluster.failing = True
        assert "released; should be back in service, but is still out" in operate(world, "release", "gpu1")["gpu1"]

    def test_an_old_view_is_called_old_and_an_outage_sends_nothing(self):
        world = World()
        world.xid(FATAL, "gpu1")
        world.apply(SchedulerFailed("k8s", "no route to it"))
        world.wait(5 * MINUTE)
        status = world.status()["gpu1"]
        assert "as last seen: k8s cannot be read" in status.outcome and status.schedulers["k8s"].stale
        world.restart(listed=False)
        world.wait(5 * MINUTE)
        assert len(world.sent) == 1 and world.status()["gpu1"].standing is Standing.OUT

    @pytest.mark.parametrize("channel", ["pager", "team pager"])
    def test_a_node_that_cannot_be_returned_is_not_resolved(self, channel):
        world = World(channels=EVERY_ROUTE)
        world.xid(FATAL, "gpu1")
        world.cluster.failing = True
        world.repair("gpu1")
        world.restart()
        world.wait(HOUR)
        assert "should be back in service, but is still out" in world.firing(channel)[0].summary
        assert world.status()["gpu1"].standing is Standing.STILL_OUT and flags(world) == NodeFlag.OUT
        world.cluster.failing = False
        world.wait(MINUTE)
        assert story(world, channel) == (1, 1)

    @pytest.mark.parametrize(
        ("end", "words"),
        [
            (lambda world: world.repair("gpu1"), "healthy"),
            (lambda world: operate(world, "release", "gpu1"), "released by ana (no repair was seen)"),
            (lambda world: world.cluster.delete("gpu1"), "its node was removed"),
        ],
        ids=["repaired", "released", "deleted"],
    )
    def test_a_resolve_says_why_even_after_a_restart(self, end, words):
        world = World()
        world.xid(FATAL, "gpu1")
        end(world)
        world.settle()
        world.restart()
        world.wait(6 * MINUTE)
        resolve = world.messages("pager")[-1]
        assert resolve.status == "resolved" and "Xid 79" in resolve.summary and words in resolve.summary


class TestOneIncident:
    @pytest.mark.parametrize("restart", [False, True])
    @pytest.mark.parametrize("how", ["each step fails", "no step cures it"])
    def test_failing_repairs_are_one_key_for_each_notifier_until_the_node_is_back(self, how, restart):
        site = Site(channels=EVERY_ROUTE)
        site.agents["gpu1"].failing = {"reset", "reboot", "power-cycle"} if how == "each step fails" else set()
        for _ in range(4):
            site.xid(RESETTABLE, "gpu1")
            site.wait(MINUTE)
            if restart:
                site.restart()
        site.wait(20 * MINUTE)
        assert site.ran() == ["reset", "reboot", "power-cycle"] and site.out == {"gpu1"}
        assert {story(site, channel) for channel in EVERY_ROUTE} == {(1, 0)}
        assert all("it needs a person" in site.firing(channel)[0].summary for channel in EVERY_ROUTE)
        assert site.firing("tickets")[0].severity is Severity.TICKET and "Xid 48" in site.ticket()
        site.reboot("gpu1")
        site.wait(MINUTE)
        assert {story(site, channel) for channel in EVERY_ROUTE} == {(1, 0)}
        site.until_back()
        site.wait(6 * MINUTE)
        assert {story(site, channel) for channel in EVERY_ROUTE} == {(1, 1)}
        assert len({one.message.key for one in site.sent}) == 1

    @pytest.mark.parametrize("mode", [Mode.ENFORCE, Mode.NOTIFY])
    def test_a_relapse_during_the_soak_is_an_update(self, mode):
        world = World()
        world.xid(FATAL, "gpu1")
        world.restart(mode=mode)
        world.reboot("gpu1")
        world.wait(30)
        world.xid(FATAL, "gpu1")
        world.wait(10 * MINUTE)
        assert story(world, "pager") == (1, 0) and "A repair did not hold" in world.firing()[0].summary

    def test_a_page_stays_open_while_a_second_fault_keeps_its_node_out(self):
        world = World()
        world.measure("gpu1", temperature=99)
        world.xid(WORN, "gpu1")
        world.measure("gpu1")
        world.wait(HOUR)
        assert story(world, "pager") == story(world, "tickets") == (1, 0) and "Xid 92" in world.firing()[0].summary
        world.repair("gpu1")
        world.wait(6 * MINUTE)
        assert story(world, "pager") == story(world, "tickets") == (1, 1)

    def test_a_hand_over_says_that_the_node_is_still_out_and_no_failed_repair_pages_again(self):
        site = Site(channels=EVERY_ROUTE, incidents=IncidentOptions(hand_over=True))
        for _ in range(4):
            site.xid(RESETTABLE, "gpu1")
            site.wait(MINUTE)
        end = site.messages("pager")[-1]
        assert end.goes_on and "goes on as a ticket" in end.summary and "out of service" in end.summary
        assert site.opened() == 1 and story(site, "both") == story(site, "tickets") == (1, 0)


class TestRefusedPage:
    @pytest.mark.parametrize("restart", [False, True])
    def test_it_goes_by_another_route_which_also_gets_the_resolve(self, restart):
        world = World()
        world.xid(FATAL, "gpu1")
        world.apply(PageRefused("pager", world.firing()[0].key))
        world.settle()
        (page,) = world.firing("tickets")
        assert page.severity is Severity.PAGE and "Xid 79" in page.summary and "pager refused it" in page.summary
        if restart:
            world.restart()
        world.repair("gpu1")
        world.wait(6 * MINUTE)
        assert story(world, "pager") == story(world, "tickets") == (1, 1)

    def test_no_other_route_is_used_while_a_second_pager_has_it(self):
        world = World(channels=CHANNELS | {"second": PAGE})
        world.xid(FATAL, "gpu1")
        for refusing, tickets in (("pager", 0), ("second", 1)):
            world.apply(PageRefused(refusing, world.firing()[0].key))
            world.wait(MINUTE)
            assert len(world.messages("tickets")) == tickets
