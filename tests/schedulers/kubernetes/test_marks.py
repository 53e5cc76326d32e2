"""What `apply` does to nodes on a real API server, and what the real scheduler makes of it."""

import asyncio

import pytest

from healthguard.model.findings import Action, State
from healthguard.model.scheduling import Owner
from tests.schedulers.kubernetes.support import KEY, REASON, RECORD, intent, until

pytestmark = pytest.mark.servers

THEIRS = {"key": "example.com/team", "value": "vision", "effect": "NoExecute", "timeAdded": "2026-01-01T00:00:00Z"}


@pytest.fixture
async def guard(kubernetes, start):
    kubernetes.add_node("gpu1", taints=[THEIRS])
    return await start(kubernetes.kubeconfig)


def version(kubernetes):
    return kubernetes.node("gpu1")["metadata"]["resourceVersion"]


async def condition_shows(kubernetes, **fields):
    await until(lambda: fields.items() <= (kubernetes.condition("gpu1") or {}).items())
    return kubernetes.condition("gpu1")


@pytest.mark.parametrize(
    ("action", "effect", "cordoned", "event"),
    [
        ("avoid", "PreferNoSchedule", False, "GpuNodeAvoided"),
        ("taint", "NoSchedule", False, "GpuNodeTainted"),
        ("cordon", "NoSchedule", True, "GpuNodeCordoned"),
        ("evict", "NoSchedule", True, "GpuNodeCordoned"),
    ],
)
async def test_each_action_and_its_undoing(kubernetes, guard, action, effect, cordoned, event):
    before = kubernetes.patch_node("gpu1", {"metadata": {"annotations": {"example.com/note": "kept"}}})

    await guard.apply(intent(action))
    view = guard.seen.views["gpu1"]
    assert (view.action, view.mark) == ("cordon" if cordoned else action, intent(action).mark)
    assert view.stopped_by is (Owner.US if cordoned else Owner.NOBODY)
    assert kubernetes.taints("gpu1") == [THEIRS, {"key": KEY, "value": "fatal-xid", "effect": effect}]
    assert kubernetes.is_cordoned("gpu1") is cordoned
    await until(lambda: kubernetes.events("gpu1"))

    await guard.apply(intent("none"))
    assert not guard.seen.views["gpu1"].marked
    await guard.stop()
    after = kubernetes.node("gpu1")
    assert after["spec"] == before["spec"]
    assert after["metadata"]["annotations"] == before["metadata"]["annotations"]
    assert [found["reason"] for found in kubernetes.events("gpu1")] == [event, "GpuNodeReturned"]


@pytest.mark.parametrize(("action", "last_resort"), [("avoid", "sick"), ("taint", None), ("cordon", None)])
async def test_the_scheduler_keeps_pods_away(kubernetes, start, action, last_resort):
    kubernetes.add_node("sick")
    guard = await start(kubernetes.kubeconfig)
    await guard.apply(intent(action, "sick"))
    # The scheduler hears of nodes in order, so once it can use this one it has heard of the marks.
    kubernetes.add_node("well", gpus=18)
    kubernetes.create_gpu_pod("only-fits-well", 9)
    await until(lambda: kubernetes.bound_to("only-fits-well"))

    for number in range(3):
        kubernetes.create_gpu_pod(f"job{number}", 3)
        assert kubernetes.bound_to(f"job{number}") == "well"
    kubernetes.create_gpu_pod("overflow", 1)
    assert kubernetes.bound_to("overflow") == last_resort

    await guard.apply(intent("none", "sick"))
    assert await until(lambda: kubernetes.bound_to("overflow")) == "sick"


async def test_a_node_that_matches_gets_no_write(kubernetes, guard, start):
    untouched = version(kubernetes)
    await guard.apply(intent("none"))
    await guard.stop()
    assert (version(kubernetes), kubernetes.events("gpu1")) == (untouched, [])

    first = await start(kubernetes.kubeconfig)
    await first.apply(intent("cordon"))
    await first.stop()
    marked = version(kubernetes)
    restarted = await start(kubernetes.kubeconfig)
    await restarted.apply(intent("cordon", confirmed=True))
    await restarted.stop()
    assert (version(kubernetes), len(kubernetes.events("gpu1"))) == (marked, 1)


async def test_a_racing_writer_loses_no_taint(kubernetes, guard):
    keys = [f"example.com/t{number}" for number in range(30)]
    racing = asyncio.create_task(asyncio.to_thread(lambda: [kubernetes.add_taint("gpu1", key) for key in keys]))
    for action in ("cordon", "avoid", "none") * 20:
        await guard.scheduler.apply([intent(action)])
    await racing
    await guard.apply(intent("taint"))
    assert [taint["key"] for taint in kubernetes.taints("gpu1")] == [THEIRS["key"], *keys, KEY]


async def test_a_stale_patch_is_worked_out_again(kubernetes, guard):
    await guard.stop_watching()
    kubernetes.add_taint("gpu1", "late")
    kubernetes.cordon("gpu1")
    await guard.apply(intent("cordon"))
    assert [taint["key"] for taint in kubernetes.taints("gpu1")] == [THEIRS["key"], "late", KEY]
    heard = [(view.action, view.stopped_by) for view in guard.seen.heard("changed")]
    assert heard == [(Action.NONE, Owner.OTHERS), (Action.CORDON, Owner.OTHERS)]


async def test_an_admins_cordon_outlasts_the_fault(kubernetes, guard):
    kubernetes.kubectl("cordon", "gpu1")
    await guard.apply(intent("cordon"))
    assert len(kubernetes.taints("gpu1")) == 2
    await guard.apply(intent("none"))
    await guard.stop()
    assert (kubernetes.is_cordoned("gpu1"), kubernetes.taints("gpu1")) == (True, [THEIRS])
    assert any("someone else's cordon stays" in event["message"] for event in kubernetes.events("gpu1"))


async def test_we_cordon_when_an_admin_lifts_theirs(kubernetes, guard):
    kubernetes.cordon("gpu1")
    await guard.apply(intent("cordon"))
    kubernetes.uncordon("gpu1")
    await until(lambda: guard.seen.views["gpu1"].stopped_by is Owner.NOBODY)
    await guard.apply(intent("cordon"))
    assert guard.seen.views["gpu1"].stopped_by is Owner.US
    await guard.apply(intent("none"))
    assert not kubernetes.is_cordoned("gpu1")


async def test_a_confirmed_cordon_that_was_lifted_is_not_put_back(kubernetes, guard):
    await guard.apply(intent("cordon"))
    await condition_shows(kubernetes, status="False")
    await guard.stop_watching()
    kubernetes.uncordon("gpu1")
    lifted = version(kubernetes)
    await guard.apply(intent("cordon", rule="another", reason="Another fault", confirmed=True))
    assert guard.seen.views["gpu1"].stopped_by is Owner.NOBODY
    await guard.stop()
    assert version(kubernetes) == lifted


async def test_a_cordon_replaced_while_we_were_down_is_theirs(kubernetes, guard, start):
    await guard.apply(intent("cordon"))
    await guard.stop()
    kubernetes.kubectl("uncordon", "gpu1")
    kubernetes.kubectl("cordon", "gpu1")
    restarted = await start(kubernetes.kubeconfig)
    assert restarted.seen.views["gpu1"].stopped_by is Owner.OTHERS
    await restarted.apply(intent("none"))
    assert (kubernetes.is_cordoned("gpu1"), kubernetes.taints("gpu1")) == (True, [THEIRS])


async def test_a_wiped_taint_is_put_back(kubernetes, guard):
    await guard.apply(intent("cordon"))
    await condition_shows(kubernetes, status="False")
    await guard.stop_watching()
    kubernetes.remove_taint("gpu1", KEY)
    await guard.apply(intent("cordon", confirmed=True))
    assert [taint["key"] for taint in kubernetes.taints("gpu1")] == [THEIRS["key"], KEY]


async def test_unreadable_marks_are_reported_and_can_be_removed(kubernetes, guard):
    await guard.apply(intent("cordon"))
    kubernetes.patch_node("gpu1", {"metadata": {"annotations": {RECORD: "damaged"}}})
    await until(lambda: guard.seen.views["gpu1"].unreadable)
    assert guard.seen.views["gpu1"].stopped_by is Owner.US
    await guard.apply(intent("none"))
    assert kubernetes.node("gpu1")["spec"] == {"taints": [THEIRS]}
    assert not guard.seen.views["gpu1"].marked


async def test_a_new_taint_key_replaces_the_old(kubernetes, guard, start):
    await guard.apply(intent("taint"))
    await guard.stop()
    key = "status-taint.cluster-autoscaler.kubernetes.io/gpu"
    renamed = await start(kubernetes.kubeconfig, taint_key=key)
    await renamed.apply(intent("taint"))
    assert [taint["key"] for taint in kubernetes.taints("gpu1")] == [THEIRS["key"], key]


async def test_a_recreated_node_is_seen_as_new_and_marked_again(kubernetes, guard):
    await guard.apply(intent("cordon"))
    old = guard.seen.views["gpu1"].uid
    await guard.stop_watching()
    kubernetes.delete_node("gpu1")
    kubernetes.add_node("gpu1")
    await guard.apply(intent("cordon", confirmed=True))
    view = guard.seen.views["gpu1"]
    assert (view.uid != old, view.marked) == (True, False)
    await guard.apply(intent("cordon"))
    await condition_shows(kubernetes, status="False")
    assert kubernetes.is_cordoned("gpu1")


async def test_a_node_that_is_gone_is_no_failure(kubernetes, guard):
    kubernetes.delete_node("gpu1")
    assert await guard.scheduler.apply([intent("cordon"), intent("cordon", "never-there")]) == {}


async def test_the_condition_and_event_explain_the_node(kubernetes, guard):
    long_ago = "2020-01-01T00:00:00Z"
    await guard.apply(intent("cordon"))
    await condition_shows(kubernetes, status="False", reason="GpuUnhealthy", message=REASON)
    await until(lambda: kubernetes.events("gpu1"))
    assert f"Cordoned: {REASON}" in kubernetes.kubectl("describe", "node", "gpu1")

    kubernetes.patch_status("gpu1", {"conditions": [{"type": "GpuHealthy", "lastTransitionTime": long_ago}]})
    await guard.apply(intent("cordon", reason="Too hot"))
    assert (await condition_shows(kubernetes, message="Too hot"))["lastTransitionTime"] == long_ago

    await guard.apply(intent("none", state=State.DEGRADED, reason="Many corrected errors"))
    assert (await condition_shows(kubernetes, status="True", reason="GpuDegraded"))["lastTransitionTime"] > long_ago
    await guard.apply(intent("none"))
    await condition_shows(kubernetes, status="True", reason="NoGpuFault")
    assert kubernetes.condition("gpu1", "Ready")["status"] == "True"


async def test_a_burst_is_cordoned_ahead_of_lesser_marks(kubernetes, start, monkeypatch):
    monkeypatch.setattr("healthguard.adapters.schedulers.kubernetes.scheduler.WRITES_AT_ONCE", 1)
    names = [f"gpu{number}" for number in range(12)]
    for name in names:
        kubernetes.add_node(name)
    guard = await start(kubernetes.kubeconfig)
    lesser = guard.apply(*(intent("avoid", name) for name in names[:6]))
    await asyncio.gather(lesser, guard.apply(*(intent("cordon", name) for name in names[6:])))
    order = list(dict.fromkeys(view.name for view in guard.seen.heard("changed")))
    assert order == [names[0], *names[6:], *names[1:6]]
