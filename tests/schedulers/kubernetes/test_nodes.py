import json

import msgspec
import pytest

from healthguard.adapters.schedulers.kubernetes.names import DEFAULT_TAINT_KEY
from healthguard.adapters.schedulers.kubernetes.nodes import read_node
from healthguard.adapters.schedulers.kubernetes.objects import NodeObject
from healthguard.adapters.schedulers.kubernetes.patches import marks_patch
from healthguard.model.findings import Action
from healthguard.model.scheduling import Owner
from tests.schedulers.kubernetes.support import KEY, REASON, RECORD, intent, merged, node_json, read


def marked(action, **spec):
    document = node_json(spec=spec)
    return merged(document, marks_patch(read(document), intent(action), KEY))


def cordon_set_by(document, *managers):
    entries = [{"manager": name, "fieldsV1": {"f:spec": {"f:unschedulable": {}}}} for name in managers]
    entries.append({"manager": "kubelet", "fieldsV1": {"f:spec": {"f:providerID": {}}}})
    return merged(document, {"metadata": {"managedFields": entries}})


@pytest.mark.parametrize(
    ("capacity", "labels", "gpus"),
    [
        ({"cpu": "64"}, {}, None),
        ({"nvidia.com/gpu": "8"}, {}, 8),
        ({"nvidia.com/gpu": "0"}, {}, 0),
        ({"amd.com/gpu": "4"}, {}, 4),
        ({"nvidia.com/gpu": "0", "nvidia.com/gpu.shared": "1k"}, {}, 1000),
        ({"nvidia.com/gpu": "6", "nvidia.com/mig-1g.10gb": "14"}, {}, 20),
        ({"nvidia.com/gpu": "8", "nvidia.com/gpumem": "640k", "nvidia.com/hostdev": "8"}, {}, 8),
        ({}, {"nvidia.com/gpu.present": "true"}, 0),
        ({}, {"nvidia.com/gpu.present": "false"}, None),
    ],
)
def test_gpus(capacity, labels, gpus):
    assert read(node_json(status={"capacity": capacity}, labels=labels)).view.gpus == gpus


@pytest.mark.parametrize(
    ("capacity", "labels", "whole"),
    [
        ({"gpu": "4"}, {}, None),
        ({"gpu": "4"}, {"gpu.count": "4", "gpu.replicas": "1", "mig.strategy": "single"}, 4),
        ({"gpu": "4"}, {"gpu.count": "3", "gpu.replicas": "1"}, 4),
        ({"gpu": "4"}, {"gpu.count": "8"}, 4),
        ({"gpu": "16"}, {"gpu.count": "4"}, 4),
        ({"gpu.shared": "16"}, {"gpu.count": "4", "gpu.replicas": "4"}, 4),
        ({"gpu": "5"}, {"gpu.count": "4", "gpu.sharing-strategy": "time-slicing"}, 4),
        ({"gpu": "14"}, {"gpu.count": "14", "gpu.product": "A100-SXM4-40GB-MIG-1g.5gb"}, None),
        ({"gpu": "14"}, {"gpu.count": "14", "mig.config": "all-1g.5gb"}, None),
        ({"gpu": "2", "mig-1g.5gb": "1"}, {"gpu.count": "2"}, None),
        ({"gpu": "4"}, {"gpu.count": "many"}, None),
    ],
)
def test_whole_gpus(capacity, labels, whole):
    capacity, labels = ({f"nvidia.com/{key}": value for key, value in one.items()} for one in (capacity, labels))
    assert read(node_json(status={"capacity": capacity}, labels=labels)).view.whole_gpus == whole


@pytest.mark.parametrize(
    ("capacity", "allocatable", "labels", "withheld", "sliced"),
    [
        ({"gpu": "8"}, {"gpu": "7"}, {}, 1, False),
        ({"gpu": "8"}, {}, {}, None, False),
        ({"gpu": "8"}, {"gpu": "0"}, {}, 8, False),
        ({"gpu": "8", "gpu.shared": "32"}, {"gpu": "0", "gpu.shared": "32"}, {}, 0, False),
        ({"gpu": "7", "mig-3g.40gb": "2"}, {"gpu": "7", "mig-3g.40gb": "2"}, {}, 0, True),
        ({"gpu": "3"}, {"gpu": "3"}, {"cloud.google.com/gke-gpu-partition-size": "2g.10gb"}, 0, True),
    ],
)
def test_withheld_and_sliced_gpus(capacity, allocatable, labels, withheld, sliced):
    counts = {"capacity": capacity, "allocatable": allocatable}
    status = {name: {f"nvidia.com/{key}": value for key, value in one.items()} for name, one in counts.items()}
    view = read(node_json(status=status, labels=labels)).view
    assert (view.withheld_gpus, view.gpus_sliced) == (withheld, sliced)


@pytest.mark.parametrize(
    ("key", "down"),
    [
        ("node.cloudprovider.kubernetes.io/shutdown", True),
        ("node.kubernetes.io/out-of-service", True),
        ("ToBeDeletedByClusterAutoscaler", True),
        ("karpenter.sh/disrupted", True),
        ("DeletionCandidateOfClusterAutoscaler", False),
        ("node.kubernetes.io/not-ready", False),
        ("node.kubernetes.io/unreachable", False),
    ],
)
def test_powered_down_by_taint(key, down):
    assert read(node_json(spec={"taints": [{"key": key, "effect": "NoSchedule"}]})).view.powered_down is down


def test_a_node_being_deleted_is_powered_down():
    assert read(node_json(deletionTimestamp="2026-01-01T00:00:00Z")).view.powered_down


def test_a_cordoned_node_gives_back_its_mark_and_reason():
    view = read(marked("cordon")).view
    assert (view.action, view.stopped_by, view.unreadable) == (Action.CORDON, Owner.US, False)
    assert (view.mark, view.reason) == (intent("cordon").mark, REASON)


def test_other_peoples_marks_are_not_ours():
    taints = [{"key": "healthguard/other", "effect": "NoSchedule"}, {"key": KEY, "effect": "NoExecute"}]
    view = read(node_json(spec={"taints": taints, "unschedulable": True}, annotations={"a/b": "c"})).view
    assert (view.marked, view.stopped_by, view.drift) == (False, Owner.OTHERS, "")


def test_a_lifted_cordon_is_nobodys():
    view = read(merged(marked("cordon"), {"spec": {"unschedulable": None}})).view
    assert (view.action, view.stopped_by) == (Action.TAINT, Owner.NOBODY)


def test_a_wiped_taint_leaves_the_node_out_and_shows_as_drift():
    before = marked("cordon")
    view = read(merged(before, {"spec": {"taints": None}})).view
    assert view.action is Action.CORDON
    assert view.drift != read(before).view.drift


@pytest.mark.parametrize(
    ("managers", "owner"),
    [
        ([], Owner.US),
        (["healthguard"], Owner.US),
        (["before-first-apply"], Owner.US),
        (["kubectl"], Owner.OTHERS),
        (["healthguard", "upgrader"], Owner.OTHERS),
    ],
)
def test_managed_fields_outrank_the_record(managers, owner):
    assert read(cordon_set_by(marked("cordon"), *managers)).view.stopped_by is owner


def edited(**changes):
    record = json.loads(marked("cordon")["metadata"]["annotations"][RECORD])
    return json.dumps(merged(record, changes))


@pytest.mark.parametrize(
    "record",
    [None, "", "{", "[]", edited(version=2), edited(mark={"version": 2}), edited(taint_key="nvidia.com/gpu")],
    ids=["missing", "empty", "cut", "list", "later-record", "later-mark", "foreign-key"],
)
def test_marks_without_a_readable_record(record):
    document = merged(marked("cordon"), {"metadata": {"annotations": {RECORD: record}}})
    view = read(document).view
    assert (view.unreadable, view.mark, view.action, view.stopped_by) == (True, None, Action.CORDON, Owner.US)
    assert read(cordon_set_by(document, "kubectl")).view.stopped_by is Owner.OTHERS


def test_our_cordon_stripped_of_everything_else_is_not_forgotten():
    view = read(cordon_set_by(node_json(spec={"unschedulable": True}), "healthguard")).view
    assert (view.unreadable, view.stopped_by) == (True, Owner.US)


def test_a_record_may_gain_keys():
    assert read(merged(marked("cordon"), {"metadata": {"annotations": {RECORD: edited(later=1)}}})).view.mark


def test_nodes_share_their_label_strings():
    one, other = (read(node_json(name, labels={"example.com/pool": "big pool"})).view for name in "ab")
    assert one.labels["example.com/pool"] is other.labels["example.com/pool"]


@pytest.mark.parametrize(
    ("state", "under_way"),
    [
        *((state, True) for state in ("cordon-required", "pod-restart-required", "uncordon-required")),
        *((state, False) for state in ("", "upgrade-required", "upgrade-done", "upgrade-failed")),
    ],
)
def test_a_driver_upgrade_is_maintenance_only_while_it_is_under_way(state, under_way):
    view = read(node_json(labels={"nvidia.com/gpu-driver-upgrade-state": state})).view
    assert view.maintenance == ("the GPU Operator's driver upgrade" if under_way else None)


def test_a_view_lists_the_taints_that_may_be_a_colleagues_and_those_that_came_later():
    def read_with(keys, previous=None):
        taints = [{"key": key, "value": "x", "effect": "NoSchedule"} for key in keys]
        document = {"metadata": {"name": "gpu1", "uid": "1", "resourceVersion": 1}, "spec": {"taints": taints}}
        return read_node(msgspec.convert(document, NodeObject), DEFAULT_TAINT_KEY, previous)

    usual = ["nvidia.com/gpu", "node.kubernetes.io/not-ready", DEFAULT_TAINT_KEY, "team"]
    later = read_with([*usual, "ops/stop"], read_with(usual))
    for node in (later, read_with([*usual, "ops/stop"], later)):
        assert node.view.taints == ("team=x:NoSchedule", "ops/stop=x:NoSchedule")
        assert node.view.later_taints == ("ops/stop=x:NoSchedule",)
