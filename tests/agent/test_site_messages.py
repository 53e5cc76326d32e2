import os
from functools import partial

import pytest

from healthguard.adapters.sources.kernel_log import LogPosition
from healthguard.adapters.sources.machine import open_log
from healthguard.agent.site_messages import LOOK_BACK, SiteMessages
from healthguard.model.events import KernelMessage
from healthguard.model.report import Event
from tests.agent.test_gate import FATAL, replace, rig  # noqa: F401

EVICTED = KernelMessage("host.evicted", ("LustreError: *was evicted",), "evicted")
FROM_A_LATER_RELEASE = KernelMessage("host.later", ("LustreError: <<", "*"), "later")
LINES = "[ 5.000000] LustreError: 1-0: This client was evicted\n[ 6.000000] NVRM: Xid (PCI:0000:4c:00): 79, gone\n"


@pytest.fixture
def follow(tmp_path):
    logs, found = [], []

    def follow(path, clock=lambda: 0):
        logs.append(open_log(path, "boot", LogPosition()))
        again, on_events = partial(open_log, path, "boot"), lambda new: found.extend(new.events.values())
        site = SiteMessages(logs[-1], path, again, on_events, LogPosition(), clock)
        return logs[-1], site, found

    yield follow
    for log in logs:
        log.close()


def test_a_new_pattern_finds_earlier_and_later_lines(follow, tmp_path):
    (path := tmp_path / "kern.log").write_text(LINES)
    log, site, found = follow(path)
    assert [event.kind for event in log.read()] == ["xid"]
    site.take((FROM_A_LATER_RELEASE, EVICTED), log.position())
    site.run_once()
    assert [event.kind for event in found] == ["host.evicted"]
    path.write_text(LINES * 2)
    assert [event.kind for event in log.read()] == ["host.evicted", "xid"]
    site.take((), log.position())
    path.write_text(LINES * 3)
    assert [event.kind for event in log.read()] == ["xid"]


@pytest.mark.parametrize(("replies", "count"), [((600, 600 + LOOK_BACK), 1), ((600, 1200), 2), ((9 * LOOK_BACK,), 2)])
def test_a_new_pattern_does_not_find_lines_from_long_before_it_was_written(follow, tmp_path, replies, count):
    """With a single late reply, the controller was away, and the pattern may be older than the lines."""
    (path := tmp_path / "kern.log").write_text(LINES)
    log, site, found = follow(path, iter((0, *replies)).__next__)
    list(log.read())
    for _ in replies[1:]:
        site.take((), log.position())
    path.write_text(LINES * 2)
    list(log.read())
    site.take((EVICTED,), log.position())
    site.run_once()
    assert [event.count for event in found] == [count]


def test_a_line_has_one_id_whichever_reader_finds_it(follow, tmp_path):
    (path := tmp_path / "kern.log").write_text(LINES)
    log, site, found = follow(path)
    site.take((EVICTED,), log.position())
    site.run_once()
    assert found == list(log.read())[:1]


def test_a_pipe_is_not_read_by_a_second_reader(follow, tmp_path):
    os.mkfifo(path := tmp_path / "kmsg")
    log, site, found = follow(path)
    path.write_text("3,9,100,-;LustreError: 1-0: This client was evicted\n")
    site.take((EVICTED,), log.position())
    site.run_once()
    assert (found, [event.id for event in log.read()]) == ([], ["9"])


def test_the_gate_closes_for_a_fault_of_the_host_only_by_its_own_trigger(rig):  # noqa: F811
    told = {"kernel_messages": (EVICTED,), "xid_classes": (("host.evicted", 0, "fatal"),)}
    rig.direct(**told)
    rig.gate.see(Event("host.evicted", 1))
    assert not rig.closed
    rig.direct(triggers=(replace(FATAL, rule="host", classes=(), codes=(("host.evicted", 0),)),), **told)
    assert [cause.reason for cause in rig.ask("verdict").local] == ["host: evicted"]
