import json
import os
import shutil
import socket
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from healthguard.adapters.sources.kernel_log import Kmsg, LogPosition
from healthguard.adapters.sources.machine import open_log
from tests.clusters.processes import wait_for
from tests.end_to_end.agent import xid_text

BANNER = "[    0.000000] Linux version 6.8.0-45-generic (buildd@host) #45\n"


def line(code):
    return f"[  100.000000] {xid_text(code)}\n"


def append(path, text):
    with open(path, "a") as file:
        file.write(text)


def codes(log):
    return [event.code for event in log.read()]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "kern.log"


@pytest.fixture
def follow(path):
    logs = []

    def follow(boot="a", place=None, at=path, **more):
        logs.append(open_log(at, boot, place or LogPosition(), **more))
        return logs[-1]

    yield follow
    for log in logs:
        log.close()


@pytest.fixture
def kmsg():
    """Datagrams come one to a read, as records do."""
    kernel, reader = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    reader.setblocking(False)

    def filled(records, place=None, **more):
        for record in records:
            kernel.send(record.encode())
        return Kmsg(reader.fileno(), "a", place or LogPosition(), **more)

    with kernel, reader:
        yield filled


RECORDS = [
    "6,4,10,-;NVRM: GPU at PCI:0000:3b:00: GPU-abc\n SUBSYSTEM=pci\n",
    f"4,5,20,-,caller=T1;{xid_text(48)}\n",
    f"12,6,30,-;{xid_text(62)}\n",
    f"4,7,5,-;{xid_text(79)}\n",
]


def test_only_the_kernels_own_records_count_unless_asked(kmsg):
    assert [(event.id, event.code) for event in kmsg(RECORDS).read()] == [("5", 48), ("7", 79)]
    assert codes(kmsg(RECORDS, user_records=True)) == [48, 62, 79]


def test_a_place_holds_within_its_boot_only(kmsg):
    log = kmsg(RECORDS, LogPosition("a", 5))
    assert [(event.code, event.uuid) for event in log.read()] == [(79, "GPU-abc")]
    assert log.position() == LogPosition("a", 7)
    assert codes(kmsg(RECORDS, LogPosition("earlier", 5))) == [48, 79]


def test_a_fault_that_waits_for_its_outcome_is_reported_once_across_restarts(kmsg):
    dead = "4,8,30,-;nvme nvme0: Disabling device after reset failure: -19\n"
    log = kmsg(RECORDS)
    list(log.read())
    kmsg([dead])
    assert (list(log.read()), log.position().sequence) == ([], 7)
    log = kmsg([*RECORDS, dead], log.position())
    assert [event.kind for event in log.read()] == ["host.nvme-dead"]
    assert list(kmsg([*RECORDS, dead], log.position()).read()) == []


def test_reading_goes_on_after_an_overrun(kmsg, monkeypatch):
    log, read, failures = kmsg(RECORDS), os.read, [BrokenPipeError()]

    def overrun(*arguments):
        if failures:
            raise failures.pop()
        return read(*arguments)

    monkeypatch.setattr(os, "read", overrun)
    assert (codes(log), log.error) == ([48, 79], None)
    assert "overwrote" in log.missed


@pytest.mark.parametrize(
    ("text", "counts"),
    [
        ("XID", True),
        ("Dec 24 10:00:00 gpu1 kernel: [5.000000] XID\r", True),
        ("2026-12-24T10:00:00.000000+00:00 gpu1 kernel: XID", True),
        ("4,12,3400,-;XID", True),
        (json.dumps({"MESSAGE": "XID", "_TRANSPORT": "kernel", "_BOOT_ID": "a"}), True),
        (json.dumps({"MESSAGE": "XID", "_TRANSPORT": "kernel", "_BOOT_ID": "b"}), False),
        ("12,12,3400,-;XID", False),
        ("Dec 24 10:00:00 gpu1 train[7]: XID", False),
        ("Dec 24 10:00:00 gpu1 train[7]: it said\n" + " " * 31 + "XID", False),
        pytest.param("x" * 65536 + "XID", False, id="the end of a long line"),
        pytest.param("\0" * 200_000 + "XID", True, id="after a hole"),
    ],
)
def test_styles_of_line(path, follow, text, counts):
    append(path, text.replace("XID", xid_text(79)) + "\n" + line(48))
    assert codes(follow()) == [79] * counts + [48]


def test_syslogs_repeats_are_counted(path, follow):
    lead = "Dec 24 10:00:00 gpu1 "
    append(path, f"{lead}kernel: message repeated 4 times: [ {xid_text(13)}]\n{lead}last message repeated 9 times\n")
    assert [event.count for event in follow().read()] == [4, 9]


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(1, 120), st.booleans()), max_size=12))
def test_ids_do_not_depend_on_how_lines_arrive_or_on_restarts(tmp_path, steps):
    path, rest = tmp_path / "kern.log", "".join(map(line, range(1, 9)))
    path.write_text("")
    log, events = open_log(path, "a", LogPosition()), []
    for size, restart in [*steps, (len(rest), False)]:
        append(path, rest[:size])
        rest = rest[size:]
        events += log.read()
        if restart:
            place = log.position()
            log.close()
            log = open_log(path, "a", place)
    afresh = open_log(path, "a", LogPosition())
    assert events == list(afresh.read())
    assert [event.code for event in events] == list(range(1, 9))
    log.close()
    afresh.close()


def rename(path):
    path.rename(f"{path}.1")
    path.touch()


def copy_and_truncate(path):
    shutil.copy(path, f"{path}.1")
    os.truncate(path, 0)


@pytest.mark.parametrize("rotate", [rename, copy_and_truncate])
@pytest.mark.parametrize("restart", [False, True])
def test_rotation_loses_and_repeats_nothing(path, follow, rotate, restart):
    append(path, line(1) + line(2))
    log = follow()
    events = list(log.read())
    for code in (10, 20, 30):
        append(path, line(code))
        rotate(path)
        append(path, line(1) + line(code + 1) + line(code + 2))
        log = follow(place=log.position()) if restart else log
        events += log.read()
    assert [event.code for event in events] == [1, 2, 10, 1, 11, 12, 20, 1, 21, 22, 30, 1, 31, 32]
    assert len({event.id for event in events}) == len(events)


def test_a_writer_that_still_holds_the_renamed_file_is_heard(path, follow):
    append(path, line(1))
    log = follow()
    rename(path)
    assert codes(log) == [1]
    append(f"{path}.1", line(2))
    assert codes(log) == [2]


def test_waiting_ends_for_a_new_folder_a_line_and_each_rotation(tmp_path, follow):
    path = tmp_path / "log/deep/kern.log"
    log, seen = follow(at=path), []
    assert log.error == "No such file or directory"

    def run():
        while seen.extend(codes(log)) or len(seen) < 5:
            log.wait()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    path.parent.mkdir(parents=True)
    for code, change in enumerate([None, None, rename, copy_and_truncate, os.unlink], 1):
        if change:
            change(path)
        append(path, line(code))
        wait_for(lambda code=code: code in seen, f"line {code}", every=0.01)
    thread.join()
    assert (seen, log.error) == ([1, 2, 3, 4, 5], None)


@pytest.mark.parametrize("sign", [BANNER, "-- Reboot --\n", "6,900,5000,-;last\n6,0,0,-;first\n"])
def test_a_first_start_skips_earlier_boots(path, follow, sign):
    append(path, line(79) + sign + line(48))
    assert codes(follow()) == [48]


def test_a_program_cannot_hide_a_fault_behind_a_banner(path, follow):
    append(path, line(79) + "Dec 24 10:00:00 gpu1 job[7]: Linux version 6.8.0 (x)\n12,1,1,-;Linux version 6.8.0 (x)\n")
    assert codes(follow()) == [79]


@pytest.mark.parametrize(
    ("before", "unread", "expected"),
    [
        (line(1), line(2) + BANNER + line(3), [(2, "a"), (3, None)]),
        (line(1), line(2) + BANNER + line(3) + BANNER + line(4), [(2, "a"), (4, None)]),
        (BANNER + line(1), line(2), [(2, "a")]),
        (line(1), line(2), [(2, None)]),
    ],
)
def test_lines_that_were_unread_at_a_reboot(path, follow, before, unread, expected):
    append(path, before)
    log = follow("a")
    assert codes(log) == [1]
    append(path, unread)
    log = follow("b", log.position())
    assert [(event.code, event.boot_id) for event in log.read()] == expected
    append(path, line(9))
    assert [(event.code, event.boot_id) for event in log.read()] == [(9, None)]


def test_the_place_outlasts_a_file_that_is_mounted_late_with_a_new_inode(path, follow, tmp_path):
    append(path, line(79))
    log = follow("a")
    assert codes(log) == [79]
    path.rename(tmp_path / "away")
    log = follow("b", log.position())
    assert codes(log) == []
    log = follow("b", log.position())
    shutil.copy(tmp_path / "away", path)
    append(path, line(48))
    assert codes(log) == [48]


def rotate(path, how, dated=False):
    """As logrotate does it."""
    if dated:
        target = f"{path}-2026120{len(list(path.parent.iterdir()))}"
    else:
        for old in sorted(path.parent.glob(f"{path.name}.*"), reverse=True):
            old.rename(path.with_name(f"{path.name}.{int(old.suffixes[1][1:]) + 1}{''.join(old.suffixes[2:])}"))
        target = f"{path}.1"
    shutil.copy(path, target) if "copy" in how else path.rename(target)
    path.write_text("")
    if "compress" in how:
        shutil.copy2(target, f"{target}.gz")
        with open(f"{target}.gz", "r+b") as file:
            file.write(b"\x1f\x8b")
        shutil.copystat(target, f"{target}.gz")
        os.unlink(target)


@pytest.mark.parametrize("dated", [False, True])
@pytest.mark.parametrize("stopped", [False, True])
@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("how", ["rename", "copy", "rename and compress", "copy and compress"])
def test_it_says_when_rotation_has_hidden_lines_and_only_then(path, follow, how, times, stopped, dated):
    append(path, line(1))
    os.utime(path, (1e9, 1e9))
    rotate(path, "rename and compress", dated)
    append(path, line(2))
    log = follow()
    assert (codes(log), log.missed) == ([2], None)
    for code in range(times):
        append(path, line(10 + code))
        rotate(path, how, dated)
    append(path, line(20))
    log = follow(place=log.position()) if stopped else log
    is_whole = codes(log) == [*range(10, 10 + times), 20]
    assert is_whole == (times == 1 and ("compress" not in how or (how.startswith("rename") and not stopped)))
    assert (log.missed is None) == is_whole
    later = follow(place=log.position())
    assert (codes(later), later.missed) == ([], None)


@pytest.mark.parametrize(("text", "missed"), [(BANNER, False), ("", False), (line(2), True)])
def test_after_a_reboot_a_lost_file_matters_only_if_it_held_the_start_of_this_boot(path, follow, text, missed):
    append(path, BANNER + line(1))
    codes(log := follow())
    rotate(path, "rename and compress")
    append(path, text)
    codes(log := follow("b", log.position()))
    assert bool(log.missed) == missed


@pytest.mark.parametrize(("place", "missed"), [(("a", 2), True), (("a", 3), False), (("earlier", 2), False)])
def test_it_says_when_the_kernel_overwrote_records_while_it_was_stopped(kmsg, place, missed):
    codes(log := kmsg(RECORDS, LogPosition(*place)))
    assert bool(log.missed) == missed
