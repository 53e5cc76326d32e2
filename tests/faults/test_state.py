"""The state folder fills up, is damaged or goes missing, under a running controller and between two runs."""

import shutil
import signal
from contextlib import closing

import pytest

from tests.faults.disk import FileLimit, disk_for
from tests.faults.story import EVERYTHING, begin, churn, end

pytestmark = pytest.mark.servers


def store_pages(guard):
    return [page["payload"]["summary"] for page in guard.pager.pages if page["dedup_key"] == "train-store"]


@pytest.mark.parametrize("make", [disk_for, FileLimit] if EVERYTHING else [disk_for])
def test_a_full_disk_pages_once_over_a_crash_and_the_next_run_resolves_that(fleet, make):
    guard = fleet.guard
    with closing(make(guard)) as disk:
        begin(fleet)
        disk.fill()
        churn(fleet)
        guard.wait(lambda: store_pages(guard), "the page")
        assert not fleet.report()
        if EVERYTHING:
            guard.kill()
            guard.launch()
            guard.wait(lambda: "the store failed" in guard.log(), "the next run to fail too")
        guard.process.signal(signal.SIGSTOP)
        disk.free()
        guard.restart()
        end(fleet)
        (page,) = store_pages(guard)
        assert "full" in page


def test_a_damaged_file_pages_and_a_fresh_start_keeps_the_limit_while_slurm_cannot_be_read(fleet):
    guard = fleet.guard
    guard.start()
    fleet.strike("n2", "n3", "gpu1")
    fleet.check()
    assert guard.stop() == 0
    with open(guard.state / "healthguard.db", "r+b") as file:
        file.seek(4096)
        file.write(b"\xff" * 8192)
    for _ in range(2 if EVERYTHING else 1):
        guard.launch()
        assert guard.exit_code() == 1
    (event,) = [event for event in guard.pager.events if event["dedup_key"] == "train-store"]
    assert "is damaged" in event["payload"]["summary"]

    guard.state.rename(guard.folder / "aside")
    fleet.proxies["slurmctld"].down()
    guard.start(synced=False)
    fleet.strike("gpu3", "gpu4")
    guard.wait(lambda: {"gpu3", "gpu4"} <= fleet.witness.marks().keys(), "the new faults to be marked")
    assert [fleet.witness.marks()[name] for name in ("gpu3", "gpu4")] == ["avoid", "avoid"]
    guard.wait(lambda: "until slurm can be read" in str(guard.pager.events), "on-call to hear why")
    fleet.proxies["slurmctld"].back()
    end(fleet)


if EVERYTHING:

    @pytest.mark.parametrize("when", ["running", "stopped"])
    def test_the_folder_is_deleted(fleet, when):
        guard = fleet.guard
        begin(fleet)
        if when == "stopped":
            guard.restart(lose_state=True)
            fleet.check()
        else:
            guard.state.rename(guard.folder / "aside")
            shutil.rmtree(guard.folder / "aside")
        churn(fleet)
        guard.restart()
        end(fleet)
