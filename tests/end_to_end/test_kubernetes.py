import pytest

from tests.clusters.prometheus import Prometheus, job
from tests.end_to_end.running import on_kubernetes, scraping, xid
from tests.standins.exporter import Exporter

pytestmark = pytest.mark.servers

NAMES = ("gpu1", "gpu2", "gpu3")
OURS = "healthguard/unhealthy"
THEIRS = {"key": "example.com/burn-in", "value": "yes", "effect": "PreferNoSchedule"}


@pytest.fixture
def cluster(kubernetes, guard):
    for name in NAMES:
        kubernetes.add_node(name)
    guard.config["schedulers"] = [on_kubernetes(kubernetes)]
    return kubernetes


@pytest.fixture
def exporter():
    with Exporter(*NAMES) as exporter:
        yield exporter


def our_effect(cluster, name):
    return next((taint["effect"] for taint in cluster.taints(name) if taint["key"] == OURS), None)


def versions(cluster):
    return {name: cluster.node(name)["metadata"]["resourceVersion"] for name in NAMES}


def more_scrapes(guard, exporter, count=4):
    goals = {name: len(exporter[name].requests) + count for name in NAMES}
    guard.wait(lambda: all(len(exporter[name].requests) >= goals[name] for name in NAMES), "more scrapes")
    guard.settle()


def take_out(guard, cluster, name, **more):
    guard.post(xid(name, **more))
    guard.settle()
    assert cluster.is_cordoned(name)


def test_xid_79_in_a_scrape_takes_the_node_out_until_it_is_rebooted(guard, cluster, exporter):
    cluster.add_taint("gpu1", **THEIRS)
    cluster.cordon("gpu3")
    untouched = versions(cluster)
    guard.start(sources=[scraping(exporter)])
    more_scrapes(guard, exporter)
    assert {guard.node(name)["state"] for name in NAMES} == {"healthy"}
    assert versions(cluster) == untouched
    assert guard.pager.requests == guard.desk.requests == []

    gpu = exporter["gpu1"].gpus[1]
    gpu.xid = 79
    guard.wait(lambda: cluster.is_cordoned("gpu1"), "the cordon")
    assert THEIRS in cluster.taints("gpu1") and our_effect(cluster, "gpu1") == "NoSchedule"
    cluster.create_gpu_pod("next", gpus=8)
    assert cluster.bound_to("next") == "gpu2"
    condition = guard.wait(lambda: cluster.condition("gpu1"), "the condition")
    assert condition["status"] == "False" and "Xid 79" in condition["message"]
    (event,) = guard.wait(lambda: cluster.events("gpu1"), "the Event")
    assert event["reason"] == "GpuNodeCordoned"
    guard.settle()
    assert [finding["subject"] for finding in guard.node("gpu1")["findings"]] == [gpu.uuid]
    (page,) = guard.pager.pages
    assert "gpu1" in page["payload"]["summary"] and "Xid 79" in page["payload"]["summary"]

    cluster.set_boot_id("gpu1", "boot-2")
    guard.wait(lambda: not cluster.is_cordoned("gpu1") and not guard.pager.open_alerts, "the node's return")
    guard.wait(lambda: cluster.condition("gpu1")["status"] == "True", "the condition to mend")
    assert cluster.taints("gpu1") == [THEIRS]
    cluster.create_gpu_pod("after", gpus=8)
    assert cluster.bound_to("after") == "gpu1"

    guard.restart()
    more_scrapes(guard, exporter)
    assert gpu.xid == 79 and guard.rules("gpu1") == [] and not cluster.is_cordoned("gpu1")
    assert len(guard.pager.pages) == 1
    assert [versions(cluster)[name] for name in ("gpu2", "gpu3")] == [untouched["gpu2"], untouched["gpu3"]]


@pytest.mark.parametrize("through", ["exporter", "prometheus"])
def test_ecc_rate_throttling_and_a_stranded_allocation(guard, cluster, exporter, through, request, tmp_path):
    guard.write_rules(
        {"name": "correctable-ecc-rate", "when": "increase(ecc_correctable[1m]) > 1000"},
        {"name": "sustained-thermal-throttle", "when": "avg(throttle_thermal[3s]) > 0.8", "for": "1s"},
        {"name": "stranded-allocation", "for": "2s"},
    )
    source = scraping(exporter)
    if through == "prometheus":
        server = Prometheus(tmp_path / "prometheus", [job("dcgm", exporter.url())])
        request.addfinalizer(server.stop)
        source = {"type": "prometheus", "url": server.url}
    exporter["gpu1"].gpus[1].set(CLOCKS_EVENT_REASONS=0x4)
    exporter["gpu2"].gpus[0].set(CLOCKS_EVENT_REASONS=0x40)
    exporter["gpu3"].set(GPU_UTIL=0)
    exporter["gpu3"].gpus[1].pod = "vision/trainer"
    guard.start(sources=[source])
    guard.wait(lambda: guard.node("gpu1")["gpus"], "a first sample")
    exporter["gpu1"].gpus[0].set(ECC_SBE_VOL_TOTAL=5000)

    def tickets():
        return {(one["rule"], one["subject"]) for ticket in guard.desk.received for one in ticket["findings"]}

    guard.wait(lambda: len(tickets()) >= 3, "three tickets")
    guard.settle()
    assert tickets() == {
        ("correctable-ecc-rate", exporter["gpu1"].gpus[0].uuid),
        ("sustained-thermal-throttle", exporter["gpu2"].gpus[0].uuid),
        ("stranded-allocation", exporter["gpu3"].gpus[1].uuid),
    }
    assert [cluster.is_cordoned(name) for name in NAMES] == [False, True, False]
    assert guard.pager.requests == []


def test_an_admins_cordon_outlasts_our_taint(guard, cluster, exporter):
    cluster.cordon("gpu1")
    guard.start(sources=[scraping(exporter)])
    guard.wait_for_gpus("gpu1")
    exporter["gpu1"].gpus[0].xid = 79
    guard.wait(lambda: our_effect(cluster, "gpu1") == "NoSchedule", "our taint")
    cluster.set_boot_id("gpu1", "boot-2")
    guard.wait(lambda: not cluster.taints("gpu1"), "our taint to go")
    guard.settle()
    assert cluster.is_cordoned("gpu1")


def test_an_uncordon_releases_the_node_and_a_new_fault_acts_at_once(guard, cluster):
    guard.start()
    take_out(guard, cluster, "gpu1")
    cluster.kubectl("uncordon", "gpu1")
    guard.wait(lambda: not cluster.taints("gpu1") and not guard.pager.open_alerts, "the release")
    guard.post(xid("gpu1"))
    guard.settle()
    assert guard.rules("gpu1") == [] and not cluster.is_cordoned("gpu1")
    take_out(guard, cluster, "gpu1", id=2)


def test_an_uncordon_while_we_are_down_is_a_release_unless_the_node_rebooted_or_was_made_again(guard, cluster):
    guard.start()
    for name in NAMES:
        take_out(guard, cluster, name)
    guard.settle()
    guard.kill()
    cluster.uncordon("gpu1")
    cluster.set_boot_id("gpu2", "boot-2")
    cluster.uncordon("gpu2")
    cluster.delete_node("gpu3")
    cluster.add_node("gpu3")
    guard.start().settle()
    assert [cluster.is_cordoned(name) for name in NAMES] == [False, True, True]


def test_after_a_lost_database_marks_are_findings_and_an_unreadable_one_is_a_hold(guard, cluster, exporter):
    guard.start()
    take_out(guard, cluster, "gpu1")
    take_out(guard, cluster, "gpu2")
    guard.kill()
    cluster.patch_node("gpu2", {"metadata": {"annotations": {"healthguard/record": "{torn"}}})
    held = cluster.node("gpu2")["spec"]
    guard.restart(lose_state=True)
    guard.settle()
    assert (guard.rules("gpu1"), guard.rules("gpu2")) == (["fatal-xid"], ["unreadable-mark"])
    assert cluster.is_cordoned("gpu1") and len(guard.pager.pages) == 1
    assert [ticket["nodes"] for ticket in guard.desk.received] == [["gpu2"]]

    for name in ("gpu2", "gpu1"):
        cluster.set_boot_id(name, "boot-2")

    def back():
        for name in ("gpu2", "gpu1"):
            guard.post({"node": name, "gpus": [{"uuid": f"GPU-{name}", "signals": {"util": 0}}]})
        return not cluster.is_cordoned("gpu1") and not guard.pager.open_alerts

    guard.wait(back, "the node's return")
    assert cluster.node("gpu2")["spec"] == held


def test_the_limit_holds_over_a_restart_with_one_page(guard, cluster):
    guard.start(limits={"max_out": 1})
    for name in NAMES:
        guard.post(xid(name))
    guard.restart()
    guard.settle()
    assert [cluster.is_cordoned(name) for name in NAMES] == [True, False, False]
    assert [our_effect(cluster, name) for name in NAMES] == ["NoSchedule", "PreferNoSchedule", "PreferNoSchedule"]
    assert (guard.status()["out"], guard.status()["over_limit"]) == (1, 2)
    guard.wait(lambda: "limit" in guard.pager.events[-1]["payload"]["summary"], "news of the limit")
    assert len(guard.pager.pages) == 1

    cluster.uncordon("gpu1")
    guard.wait(lambda: cluster.is_cordoned("gpu2"), "the next node to get the place")
    assert not cluster.is_cordoned("gpu3")


def test_a_dry_run_writes_nothing_and_each_wider_mode_acts_on_what_it_found(guard, cluster):
    untouched = versions(cluster)
    guard.start("--dry-run")
    guard.post(xid("gpu1"))
    guard.settle()
    assert (guard.node("gpu1")["state"], guard.node("gpu1")["action"]) == ("unhealthy", "cordon")
    assert guard.stop() == 0
    assert guard.pager.requests == guard.desk.requests == []

    guard.start(mode="notify").settle()
    assert guard.stop() == 0
    assert len(guard.pager.pages) == 1
    assert versions(cluster) == untouched and cluster.events("gpu1") == []

    guard.start(mode="enforce").settle()
    assert cluster.is_cordoned("gpu1") and len(guard.pager.pages) == 1


def test_a_crash_straight_after_a_2xx_loses_neither_cordon_nor_page(guard, cluster):
    guard.pager.hang()
    guard.start()
    guard.post(xid("gpu1"))
    guard.kill()
    guard.pager.recover()
    guard.start().settle()
    assert cluster.is_cordoned("gpu1") and len(guard.pager.pages) == 1


def test_names_match_across_case_and_domain_and_a_stranger_is_shown(guard, cluster):
    cluster.add_node("gpu9.rack2.example.com")
    guard.start()
    for name in ("GPU1.Example.COM", "Gpu9", "stranger"):
        guard.post(xid(name))
    guard.settle()
    assert cluster.is_cordoned("gpu1") and cluster.is_cordoned("gpu9.rack2.example.com")
    stranger = guard.nodes()["stranger"]
    assert (stranger["state"], stranger["managed"]) == ("unhealthy", False)
    assert "no scheduler has" in stranger["outcome"]
