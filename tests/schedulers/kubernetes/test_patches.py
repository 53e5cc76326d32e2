import re
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from healthguard.adapters.schedulers.kubernetes.names import taint_value
from healthguard.adapters.schedulers.kubernetes.patches import (
    condition_for,
    condition_patch,
    has_condition,
    marks_patch,
    released_by_person,
)
from healthguard.model.findings import Action, State
from healthguard.model.scheduling import Owner
from tests.schedulers.kubernetes.support import KEY, intent, merged, node_json, read

OTHER_KEY = "example.com/gpu-fault"

foreign_taints = st.lists(
    st.fixed_dictionaries(
        {
            "key": st.sampled_from(["nvidia.com/gpu", "team", "healthguard/other", KEY + "-x"]),
            "effect": st.sampled_from(["NoSchedule", "PreferNoSchedule", "NoExecute"]),
        },
        optional={"value": st.text("ab", max_size=2), "timeAdded": st.just("2026-01-01T00:00:00Z"), "new": st.none()},
    )
    | st.just({"key": KEY, "effect": "NoExecute"}),
    unique_by=lambda taint: (taint["key"], taint["effect"]),
    max_size=5,
)
steps = st.lists(st.tuples(st.sampled_from(Action), st.text(max_size=80), st.sampled_from([KEY, OTHER_KEY])))


def applied(document, wanted, key=KEY):
    return merged(document, marks_patch(read(document, key), wanted, key) or {})


@given(foreign_taints, st.booleans(), steps)
def test_any_run_of_intents_holds_and_leaves_the_node_as_it_was(taints, cordoned, steps):
    spec = ({"taints": taints} if taints else {}) | ({"unschedulable": True} if cordoned else {})
    document = original = node_json(spec=spec, annotations={"theirs": "kept"})
    for action, rule, key in [*steps, (Action.NONE, "", KEY)]:
        wanted = intent(action, rule=rule)
        document = applied(document, wanted, key)
        node = read(document, key)
        assert marks_patch(node, wanted, key) is None
        assert node.view.action is (Action.CORDON if action is Action.EVICT else action)
        assert node.view.mark == wanted.mark
        assert (node.view.stopped_by is Owner.OTHERS) == cordoned
        now = document["spec"].get("taints", [])
        assert now[: len(taints)] == taints
        assert [taint["key"] for taint in now[len(taints) :]] == ([] if action is Action.NONE else [key])
        assert all(taint["effect"] != "NoExecute" for taint in now[len(taints) :])
    assert document == original


def test_a_patch_names_the_version_that_it_came_from():
    assert marks_patch(read(node_json(version=41)), intent("avoid"), KEY)["metadata"]["resourceVersion"] == "41"


@given(st.text())
def test_any_rule_name_makes_a_valid_taint_value(rule):
    assert re.fullmatch(r"([A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)?", taint_value(rule))


@pytest.mark.parametrize(
    ("cordoned_first", "action", "confirmed", "expected"),
    [
        (False, "cordon", True, True),
        (False, "taint", True, True),
        (False, "cordon", False, False),
        (False, "none", True, False),
        (True, "cordon", True, False),
    ],
)
def test_only_lifting_our_own_confirmed_cordon_is_a_release(cordoned_first, action, confirmed, expected):
    document = applied(node_json(spec={"unschedulable": cordoned_first}), intent("cordon"))
    assert not released_by_person(read(document), intent(action, confirmed=confirmed))
    lifted = read(merged(document, {"spec": {"unschedulable": None}}))
    assert released_by_person(lifted, intent(action, confirmed=confirmed)) is expected


def test_wiping_every_mark_is_a_release_too():
    assert released_by_person(read(node_json()), intent("cordon", confirmed=True))


def test_the_transition_time_moves_only_with_the_status():
    document, days = node_json(), []
    run = [intent("cordon"), intent("cordon", reason="Too hot"), intent("none", state=State.DEGRADED), intent("none")]
    for day, wanted in enumerate(run, start=1):
        assert not has_condition(read(document), condition_for(wanted))
        patch = condition_patch(read(document), condition_for(wanted), datetime(2026, 1, day, tzinfo=UTC))
        document = merged(document, patch)
        assert has_condition(read(document), condition_for(wanted))
        days.append(datetime.fromisoformat(read(document).health_since).day)
    assert days == [1, 1, 3, 3]
    assert read(document).view.drift == ""
