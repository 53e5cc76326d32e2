"""The real controller, its policy files and a real API server: a sick node stays out through edits and upgrades."""

import time

import pytest

from tests.end_to_end.conftest import guard
from tests.end_to_end.running import on_kubernetes, xid

__all__ = ["guard"]
pytestmark = pytest.mark.servers

UPGRADE = "nvidia.com/gpu-driver-upgrade-state"
MINE = {"name": "mine", "xid": [92], "severity": "page", "action": "cordon"}


def test_a_policy_file_that_is_away_or_edited_returns_no_sick_node(guard, kubernetes):
    for name in ("gpu1", "gpu2"):
        kubernetes.add_node(name)
    guard.write_rules(MINE)
    guard.start(schedulers=[on_kubernetes(kubernetes)])
    guard.post(xid("gpu1", 92))
    guard.post(xid("gpu2", 45))
    guard.settle()

    def stays_out():
        end = time.monotonic() + 0.5
        while time.monotonic() < end:
            assert kubernetes.is_cordoned("gpu1")

    (guard.folder / "site/rules.yaml").unlink()
    guard.wait(lambda: "a policy file is gone or empty" in guard.log(), "the warning")
    stays_out()
    guard.restart()
    guard.wait(lambda: "have lost their rule" in guard.log(), "the warning")
    stays_out()

    narrowed = {"name": "fatal-xid", "action": "evict", "exclude": {"team": "serving"}}
    guard.write_rules(MINE | {"name": "renamed", "xid": [92, 45]}, narrowed)
    guard.wait(lambda: kubernetes.is_cordoned("gpu2"), "the old event to be judged")
    guard.settle()
    assert kubernetes.is_cordoned("gpu1") and "renamed" in guard.rules("gpu1")
    assert {request["event_action"] for request in guard.pager.events} == {"trigger"}
    assert "opens no finding of this rule at all" in guard.log()


def test_an_event_during_a_driver_upgrade_is_judged_at_its_end_unless_the_driver_was_reloaded(guard, kubernetes):
    for name in ("gpu1", "gpu2"):
        kubernetes.add_node(name, labels={UPGRADE: "pod-restart-required"})
    guard.start(schedulers=[on_kubernetes(kubernetes)])
    for name in ("gpu1", "gpu2"):
        guard.post(xid(name, 119, versions={"driver": "570.1"}))
    guard.post({"node": "gpu1", "versions": {"driver": "580.1"}})
    guard.settle()
    guard.restart()
    for name in ("gpu1", "gpu2"):
        kubernetes.patch_node(name, {"metadata": {"labels": {UPGRADE: "upgrade-done"}}})
    guard.wait(lambda: kubernetes.is_cordoned("gpu2"), "the cordon")
    guard.settle()
    assert not kubernetes.is_cordoned("gpu1") and len(guard.pager.pages) == 1
