"""A former leader's patch reaches the real API server after its successor has begun."""

from contextlib import asynccontextmanager

import pytest

from healthguard.adapters.schedulers.kubernetes.names import MANAGER
from healthguard.adapters.schedulers.kubernetes.patches import marks_patch
from healthguard.adapters.schedulers.kubernetes.settings import KubernetesSettings
from tests.clusters.kubernetes import MERGE, NODES
from tests.controller.rig import running
from tests.end_to_end.running import xid
from tests.schedulers.kubernetes.support import KEY, RECORD, intent, read, until

pytestmark = pytest.mark.servers


@pytest.fixture
def lead(kubernetes, tmp_path):
    def begin(controller):
        controller.core._node_sync.stale_writes.begin(controller.clock())

    @asynccontextmanager
    async def lead():
        scheduler = KubernetesSettings(type="kubernetes", kubeconfig=kubernetes.kubeconfig).build(interval=1)
        async with running(tmp_path, scheduler, prepare=begin) as rig:
            yield rig
            assert rig.controller.supervisor.caught == 0

    kubernetes.add_node("gpu1")
    return lead


async def leave_a_cordon_on_its_way(lead):
    """Returns the patch. The leader has stored that the finding is over."""
    patches = []
    async with lead() as rig:

        async def never_arrives(_name, patch):
            patches.append(patch)
            await until(lambda: False)

        rig.scheduler._api.patch_node = never_arrives
        await rig.post(xid("gpu1"))
        await until(lambda: patches)
        await rig.client.post("/v1/release", json={"nodes": "gpu1", "reason": "reseated"}, raise_for_status=True)
    return patches[0]


def land(kubernetes, patch):
    return kubernetes.send("PATCH", f"{NODES}/gpu1?fieldManager={MANAGER}", patch, MERGE)[0]


async def test_a_late_cordon_is_refused_once_its_place_is_free(kubernetes, lead):
    late = await leave_a_cordon_on_its_way(lead)
    async with lead() as rig:
        await until(lambda: not rig.controller.core._planner.plans)
        assert land(kubernetes, late) == 409 and not kubernetes.is_cordoned("gpu1")


async def test_a_late_cordon_that_lands_is_lifted_and_brings_back_no_finding(kubernetes, lead):
    late = await leave_a_cordon_on_its_way(lead)
    async with lead() as rig:
        await until(lambda: not rig.controller.core._planner.plans)
        del late["metadata"]["resourceVersion"]
        assert late["spec"]["unschedulable"] and land(kubernetes, late) == 200
        await until(lambda: RECORD not in kubernetes.node("gpu1")["metadata"].get("annotations", {}))
        assert not kubernetes.is_cordoned("gpu1") and kubernetes.taints("gpu1") == []
        assert (await rig.get("/v1/nodes/gpu1"))["findings"] == []


async def test_a_fence_that_comes_too_late_lifts_what_landed(kubernetes, start):
    node = kubernetes.add_node("gpu1")
    successor = await start(kubernetes.kubeconfig)
    patch_status = successor.scheduler._api.patch_status

    async def overtaken(name, patch):
        land(kubernetes, marks_patch(read(node), intent("cordon"), KEY))
        return await patch_status(name, patch)

    successor.scheduler._api.patch_status = overtaken
    await successor.apply(intent("none", fence=True))
    assert not kubernetes.is_cordoned("gpu1") and kubernetes.node("gpu1")["spec"].get("taints") is None
