import os
from functools import partial

import pytest

from healthguard.adapters.sources.kernel_log import LogPosition
from healthguard.adapters.sources.machine import open_log
from healthguard.agent.site_messages import SiteMessages
from healthguard.model.events import KernelMessage
from healthguard.model.report import Event
from tests.agent.test_gate import FATAL, replace, rig  # noqa: F401

EVICTED = KernelMessage("host.evicted", ("LustreError: *was evicted",), "evicted")
FROM_A_LATER_RELEASE = KernelMessage("host.later", ("LustreError: <<", "*"), "later")
LINES = "[ 5.000000] LustreError: 1-0: This client was evicted\n[ 6.000000] NVRM: Xid (PCI:0000:4c:00): 79, gone\n"


@pytest.fixture
def follow(tmp_path):
    logs, found = [], []

    def follow(path):
        logs.append(open_log(path, "boot", LogPosition()))
        site = SiteMessages(
            logs[-1], path, partial(open_log, path, "boot"), lambda new: found.extend(new.events.values())
        )
        return logs[-1], site, found

    yield follow
    for log in logs:
        log.close()


def test_a_new_pattern_finds_earlier_and_later_lines(follow, tmp_path):
    (path := tmp_path / "kern.log").write_text(LINES)
    log, site, found = follow(path)
    assert [event.kind for event in log.read()] == ["xid"]
    site.take((FROM_A_LATER_RELEASE, EVICTED))
    site.run_once()
    assert [event.kind for event in found] == ["host.evicted"]
    path.write_text(LINES * 2)
    assert [event.kind for event in log.read()] == ["host.evicted", "xid"]
    site.take(())
    path.write_text(LINES * 3)
    assert [event.kind for event in log.read()] == ["xid"]


def test_a_line_has_one_id_whichever_reader_finds_it(follow, tmp_path):
    (path := tmp_path / "kern.log").write_text(LINES)
    log, site, found = follow(path)
    site.take((EVICTED,))
    site.run_once()
    assert found == list(log.read())[:1]


def test_a_pipe_is_not_read_by_a_second_reader(follow, tmp_path):
    os.mkfifo(path := tmp_path / "kmsg")
    log, site, found = follow(path)
    path.write_text("3,9,100,-;LustreError: 1-0: This client was evicted\n")
    site.take((EVICTED,))
    site.run_once()
    assert (found, [event.id for event in log.read()]) == ([], ["9"])


def test_the_gate_closes_for_a_fault_of_the_host_only_by_its_own_trigger(rig):  # noqa: F811
    told = {"kernel_messages": (EVICTED,), "xid_classes": (("host.evicted", 0, "fatal"),)}
    rig.direct(**told)
    rig.gate.see(Event("host.evicted", 1))
    assert not rig.closed
    rig.direct(triggers=(replace(FATAL, rule="host", classes=(), codes=(("host.evicted", 0),)),), **told)
    assert [cause.reason for cause in rig.ask("verdict").local] == ["host: evicted"]
