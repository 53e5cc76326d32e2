"""Faults in a log file that wait for the line with their outcome."""

import pytest

from tests.agent.test_kernel_log import BANNER, append, codes, follow, line, path  # noqa: F401

# ruff: noqa: F811


def dead_disk(number):
    return f"[  100.000000] nvme nvme{number}: Disabling device after reset failure: -19\n"


def test_a_fault_that_waits_for_its_outcome_outlasts_a_restart_with_an_id_of_its_own(follow, path):
    path.write_text(line(13))
    log = follow()
    assert codes(log) == [13]
    append(path, dead_disk(1) + dead_disk(2))
    assert codes(log) == codes(log) == []
    found = list((log := follow(place=log.position())).read())
    assert [event.kind for event in found] == ["host.nvme-dead"] * 2 and found[0].id != found[1].id
    assert codes(follow(place=log.position())) == []
    append(path, line(13))
    assert list(follow().read())[2:] == found


@pytest.mark.parametrize("after", [BANNER, "-- Reboot --\n", ""])
def test_such_a_fault_of_the_boot_before_does_not_count_in_this_one(follow, path, after):
    path.write_text(BANNER)
    assert codes(log := follow()) == []
    append(path, dead_disk(1) + after)
    assert [event for event in follow("b", log.position()).read() if not event.boot_id] == []
