"""An open store whose files are tampered with, and the limit after a lost database. No servers."""

import shutil

import pytest

from healthguard.adapters.store.store import Store, StoreError
from healthguard.controller import committer
from healthguard.model.records import Changes, RecordKind
from tests.controller.rig import running, until
from tests.core.cluster import Cluster
from tests.core.world import FATAL, World


async def note(store, key):
    await store.commit(Changes({(RecordKind.NODE, key): b"{}" + b" " * 9000}))


async def after_a_crash(folder, tmp_path):
    """The keys that are on disk just now."""
    store = await Store.open(shutil.copytree(folder, tmp_path / "copy"))
    try:
        return sorted((await store.load()).records[RecordKind.NODE])
    finally:
        await store.close()


@pytest.fixture
async def store(tmp_path):
    store = await Store.open(tmp_path / "state")
    await note(store, "a")
    yield store
    await store.close()


@pytest.mark.parametrize("gone", ["healthguard.db", "healthguard.db-wal", "healthguard.db*", "lock", "*", None])
async def test_what_is_deleted_is_written_again_and_locked(store, tmp_path, gone):
    folder = tmp_path / "state"
    for path in list(folder.glob(gone or "*")):
        path.unlink()
    if gone is None:
        folder.rmdir()
    await note(store, "b")
    await note(store, "c")
    assert await after_a_crash(folder, tmp_path) == ["a", "b", "c"]
    with pytest.raises(StoreError, match="another controller"):
        await Store.open(folder)


async def test_a_file_that_takes_its_place_is_kept_beside_it(store, tmp_path):
    folder = tmp_path / "state"
    (tmp_path / "backup").write_bytes(b"an old backup")
    (tmp_path / "backup").rename(folder / "healthguard.db")
    await note(store, "b")
    assert [path.read_bytes() for path in folder.glob("*.replaced-*")] == [b"an old backup"]
    assert await after_a_crash(folder, tmp_path) == ["a", "b"]


async def test_a_clean_stop_saves_a_deleted_database(store, tmp_path):
    shutil.rmtree(tmp_path / "state")
    await store.close()
    assert await after_a_crash(tmp_path / "state", tmp_path) == ["a"]


async def test_a_new_folder_that_another_controller_has_is_left_to_it(store, tmp_path):
    shutil.rmtree(tmp_path / "state")
    other = await Store.open(tmp_path / "state")
    with pytest.raises(StoreError, match="another controller"):
        await note(store, "b")
    assert await after_a_crash(tmp_path / "state", tmp_path) == []
    await other.close()


async def test_an_idle_controller_pages_when_its_file_is_written_over(tmp_path, monkeypatch):
    monkeypatch.setattr(committer, "LOOK_EVERY", 0.01)
    async with running(tmp_path) as rig:
        await rig.controller.stored()
    async with running(tmp_path) as rig:
        await rig.controller.stored()
        (tmp_path / "healthguard.db").write_bytes(b"\xff" * 100_000)
        await until(lambda: rig.pagers[0].told("train-store"))
        assert "is damaged" in rig.pagers[0].messages[0].summary


@pytest.mark.parametrize("restarts", [0, 1])
@pytest.mark.parametrize(("max_out", "meanwhile", "then"), [("3", 0, 0), ("4", 0, 1), ("100%", 1, 1)])
def test_after_a_lost_database_no_place_is_given_until_every_scheduler_is_read(max_out, meanwhile, then, restarts):
    kubernetes, slurm = Cluster("k8s", ["gpu1", "gpu2"]), Cluster("slurm", ["n1", "n2", "n3"])
    world = World(kubernetes, slurm, max_out=max_out)
    world.xid(FATAL, "n1", "n2", "gpu2")
    for mishap in [world.lose_database] + [world.restart] * restarts:
        mishap(listed=False)
        kubernetes.connect(world.links["k8s"])
        world.xid(FATAL, "gpu1")
        assert kubernetes["gpu1"].action.out == meanwhile
    slurm.connect(world.links["slurm"])
    world.settle()
    assert kubernetes["gpu1"].action.out == then and slurm["n1"].action.out and slurm["n2"].action.out


def test_at_a_first_start_a_dead_scheduler_does_not_hold_up_the_other():
    kubernetes, slurm = Cluster("k8s", ["gpu1", "gpu2"]), Cluster("slurm", ["n1"])
    world = World(kubernetes, slurm, max_out="2")
    world.lose_database(listed=False)
    kubernetes.connect(world.links["k8s"])
    world.xid(FATAL, "gpu1")
    assert kubernetes["gpu1"].action.out
