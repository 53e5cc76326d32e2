import json
import random
import time

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from healthguard.adapters.formats.kernel_log import looks_like_kernel_log, parse_kernel_log
from healthguard.model.report import Report
from healthguard.model.text import decode

XID = "NVRM: Xid (PCI:0000:3B:00): 79, pid=12, name=train, GPU has fallen off the bus."
PCI = "0000:3b:00"
BANNER = "Linux version 6.8.0-45-generic (builder@example) (gcc 13.2.0) #45 SMP"

FAULTS = {
    XID: ("xid", 79, PCI),
    "NVRM: Xid (PCI:0008:3b:00 GPU-I:03 GPU-CI:01): 94, pid=3, Contained: SM (0x1)": ("xid", 94, "0008:3b:00"),
    "NVRM: Xid (0000:3b:00): 8": ("xid", 8, PCI),
    "NVRM: Xid (PCI:0000:3b:00): 45, name=NVRM: Xid (PCI:, Ch 01 caused by previous Xid 48": ("xid", 45, PCI),
    "NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.": ("fallen_off_bus", None, PCI),
    "NVRM: GPU at 0000:3b:00.0 has fallen off the bus.": ("fallen_off_bus", None, PCI),
    "NVRM: GPU 0000:3b:00.0: RmInitAdapter failed! (0x25:0x65:1400)": ("init_failed", None, PCI),
    "NVRM: RmInitAdapter failed! (0x25:0x65:1400)": ("init_failed", None, None),
    "nvidia-nvswitch2: SXid (PCI:0000:3b:00.0): 22003, Fatal, MINION halted": ("sxid", 22003, PCI),
    "amdgpu 0000:3b:00.0: amdgpu: {2}socket: 1, die: 0, 4 new uncorrectable hardware errors": ("amd", None, PCI),
    "amdgpu 0000:3b:00.0: [gfxhub] page fault (src_id:0 ring:24 vmid:3 pasid:32770)": ("amd", None, PCI),
    "[drm:amdgpu_job_timedout [amdgpu]] *ERROR* ring gfx timeout, but soft recovered": ("amd", None, None),
}
HARMLESS = [
    "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  580.1",
    "NVRM: RmInitAdapter: osInitNvMapping failed, bailing out of RmInitAdapter",
    "nvidia-modeset: Loading NVIDIA Kernel Mode Setting Driver",
    "r8169 0000:02:00.0 eth0: RTL8125B, XID 641, IRQ 40",
    "usb usb1: New USB device found",
    "amdgpu 0000:3b:00.0: amdgpu: 0 uncorrectable hardware errors detected in umc block",
    "amdgpu 0000:3b:00.0: amdgpu: GPU reset(1) succeeded!",
    "amdgpu 0000:3b:00.0: amdgpu:  in process GPU reset begin! pid 7",
    f"audit: type=1400 comm={XID}",
    f"Out of memory: Killed process 7 (x kernel: {XID})",
]
HOSTLESS = [
    "",
    "    ",
    "[   12.345678] ",
    "[1234567.345678][ T1946] ",
    "[   12.345678] [    C3] ",
    "[Tue Mar  3 04:05:06 2026] ",
    "[Di Mär  3 04:05:06 2026] ",
    "[Mar 3 04:05] ",
    "[  +0.000123] ",
    "[<    0.000123>] ",
    "[   12.345678 <    0.000123>] ",
    "\x1b[32m[   12.345678] \x1b[0m\x1b[33m",
    "<4>[   12.345678] ",
    "<4>",
    "kern  :err   : ",
    "kern  :warn  : [Tue Mar  3 04:05:06 2026] ",
    "2026-03-03T04:05:06,123456+01:00 ",
    "kern  :warn  : 2026-03-03T04:05:06,123456-06:00 ",
    "4,812,12345678,-;",
    "12,812,12345678,-,caller=T77;",
    "kernel: ",
    "kernel: [   12.345678] ",
    "Mar 03 04:05:06 kernel: ",
    "Mar 03 04:05:06 localhost kernel: ",
    "<4>1 2026-03-03T04:05:06Z - kernel - - - ",
    "kern: warning: [2026-03-03T04:05:06.123456789Z]: ",
]
HOSTED = [
    "Mar  3 04:05:06 gpu7 kernel: ",
    "Mar 03 04:05:06.123456 gpu7 kernel: [   12.345678] ",
    "févr. 03 04:05:06 gpu7 kernel: ",
    "3月 03 04:05:06 gpu7 kernel: ",
    "<4>Mar  3 04:05:06 gpu7 kernel:",
    "Mar  3 04:05:06 gpu7 kern.warn kernel: [   12.345678] ",
    "Mar  3 04:05:06 gpu7 [   12.345678] ",
    "2026-03-03T04:05:06+0000 gpu7 kernel: ",
    "2026-03-03T04:05:06.123456+00:00 gpu7 kernel: ",
    "2026-03-03 04:05:06 gpu7 kernel: ",
    "2026/03/03 04:05:06 gpu7 kernel: ",
    "Tue 2026-03-03 04:05:06 CET gpu7 kernel: ",
    "1772510706.123456 gpu7 kernel: ",
    "[   12.345678] gpu7 kernel: ",
    "[   12.345678 <    0.000123 >] gpu7 kernel: ",
    "<4>1 2026-03-03T04:05:06.123Z gpu7 kernel - - - [   12.345678] ",
    '<4>1 2026-03-03T04:05:06Z gpu7 kernel - - [meta sequenceId="9"] ',
    "gpu7: kern:    info: [2026-03-03T04:05:06.123456789Z]: ",
    "gpu7: [   12.345678] ",
]
GREP = ["", "17:", "17-", "/var/log/kern.log.1:", "logs/dmesg-old.txt:17:", "kern.log-17-"]
PROGRAMS = [
    "Mar  3 04:05:06 gpu7 alice: ",
    "Mar  3 04:05:06 gpu7 python3[812]: ",
    "Mar  3 04:05:06 gpu7 kernel[812]: ",
    "Mar  3 04:05:06 gpu7 watcher[812]: kernel: ",
    "Mar  3 04:05:06 gpu7 watcher[812]: Mar  3 04:05:06 gpu8 kernel: ",
    "Mar  3 04:05:06 gpu7 watcher[812]: saw this:\n                                   ",
    "Mar  3 04:05:06 gpu7 watcher: message repeated 2 times: [ ",
    "Mar  3 04:05:06 gpu7 ",
    "Mar  3 04:05:06 watcher: kernel: ",
    "2026-03-03T04:05:06.123456+00:00 gpu7 watcher: [   12.345678] ",
    "<14>1 2026-03-03T04:05:06Z gpu7 watcher 812 - - ",
    "[   12.345678] gpu7 watcher[812]: ",
    "watcher: ",
    "root@gpu7:~# echo ",
]


def parse(*lines):
    return parse_kernel_log("\n".join(lines) + "\n", "given", "a.log")


def faults(*lines):
    return [(event.kind, event.code, event.pci) for report in parse(*lines) for event in report.events]


def syslog(message, host="gpu7", second=6):
    return f"Mar 03 04:05:{second:02} {host} kernel: {message}"


def xid(code):
    return f"NVRM: Xid (PCI:0000:3b:00): {code}, words"


@pytest.mark.parametrize("prefix", HOSTLESS + HOSTED)
def test_every_message_behind_every_prefix(prefix):
    node = "gpu7" if prefix in HOSTED else "given"
    # `17-gpu7:` can as well be a host of that name.
    for grep in [lead for lead in GREP if not (lead.endswith("-") and prefix.startswith("gpu7:"))]:
        for message in [*FAULTS, *HARMLESS]:
            line = grep + prefix + message
            [report] = parse(line)
            found = [(event.kind, event.code, event.pci, event.text) for event in report.events]
            assert found == ([(*FAULTS[message], message)] if message in FAULTS else []), line
            assert (report.node, report.source, report.gpus, report.boot_id) == (node, "kernel-log", None, None), line
            assert looks_like_kernel_log(line), line


@given(st.lists(st.tuples(st.sampled_from(HOSTLESS + HOSTED), st.sampled_from([*FAULTS, *HARMLESS])), max_size=12))
def test_any_mix_of_prefixes_gives_each_fault_once(rows):
    [report] = parse("root@gpu7:~# dmesg | grep 'NVRM: Xid'", "", *(prefix + message for prefix, message in rows))
    assert [event.text for event in report.events] == [message for _, message in rows if message in FAULTS]
    assert len({event.id for event in report.events}) == len(report.events)


@pytest.mark.parametrize("prefix", PROGRAMS)
def test_a_program_cannot_log_a_fault(prefix):
    for grep in GREP:
        for message in FAULTS:
            assert faults(grep + prefix + message) == [], grep + prefix + message


@pytest.mark.parametrize("prefix", ["", "[   12.345678] ", "Mar  3 04:05:06 gpu7 kernel: ", "4,812,12345678,-;"])
def test_the_three_line_notice(prefix):
    lines = ["NVRM: The NVIDIA GPU 0000:3b:00.0", "NVRM: (PCI ID: 10de:2330) installed in this system has"]
    lines.append("NVRM: fallen off the bus and is not responding to commands.")
    for joint in ("\n" + prefix, "\n" + " " * len(prefix), "\\x0a", "#012"):
        assert faults(prefix + joint.join(lines)) == [("fallen_off_bus", None, PCI)]


def export(fields):
    def row(name, value):
        return f"{name}\n{chr(len(value))}{chr(0) * 7}{value}\n" if "\n" in value else f"{name}={value}\n"

    return "__CURSOR=s=1\n" + "".join(row(*field) for field in fields.items())


def verbose(fields):
    rows = (f"    {name}=" + value.replace("\n", "\n            ") for name, value in fields.items())
    return "\n".join(["Tue 2026-03-03 04:05:06.123456 UTC [s=1;i=2]", *rows])


JOURNAL_FORMS = {
    "json": json.dumps,
    "json-seq": lambda fields: "\x1e" + json.dumps(fields),
    "json-sse": lambda fields: f"data: {json.dumps(fields)}\n",
    "json-pretty": lambda fields: json.dumps(fields, indent="\t", separators=(",", " : ")),
    "json-bytes": lambda fields: json.dumps(fields | {"MESSAGE": list(fields["MESSAGE"].encode())}, indent=2),
    "export": export,
    "verbose": verbose,
}


@pytest.mark.parametrize("form", JOURNAL_FORMS)
def test_the_journals_structured_forms(form):
    def entry(message, boot, transport="kernel"):
        fields = {"MESSAGE": message, "SYSLOG_IDENTIFIER": "kernel", "_TRANSPORT": transport}
        return JOURNAL_FORMS[form](fields | {"_HOSTNAME": "gpu7", "_BOOT_ID": boot})

    lines = [
        entry(xid(48), "aa"),
        entry(BANNER, "bb"),
        entry(xid(62), "bb", "syslog"),
        entry(f"a program that quotes the driver, at length:\n{xid(64)}", "bb", "stdout"),
        entry("NVRM: The NVIDIA GPU 0000:3b:00.0\nNVRM: fallen off the bus and is not responding", "bb"),
    ]
    [report] = parse(*lines)
    assert (report.node, report.boot_id) == ("gpu7", "bb")
    assert [(event.code, event.pci, event.boot_id) for event in report.events] == [(48, PCI, "aa"), (None, PCI, None)]
    assert looks_like_kernel_log(lines[1])


def test_dmesg_as_json():
    entries = [f'         "pri": 4,\n         "time": 12.3,\n         "msg": "{xid(code)}"' for code in (48, 63)]
    text = '{\n   "dmesg": [\n      {\n' + "\n      },{\n".join(entries) + "\n      }\n   ]\n}"
    assert looks_like_kernel_log(text)
    assert faults(text) == [("xid", 48, PCI), ("xid", 63, PCI)]


def test_a_broken_entry_hides_no_later_line():
    for broken in ("{", '{"MESSAGE":"NVRM', "MESSAGE=cut short", "\x00" * 40):
        assert faults(broken, syslog(XID)) == [("xid", 79, PCI)]


def test_repeats_are_counted():
    [report] = parse(
        syslog(f"message repeated 41 times: [ {xid(13)}]"),
        syslog(xid(31)),
        "Mar 03 04:05:07 gpu7 last message repeated 4 times",
        syslog("eth0: link is up"),
        "Mar 03 04:05:08 gpu7 last message repeated 9 times",
    )
    assert [(event.text, event.count) for event in report.events] == [(xid(13), 41), (xid(31), 5)]


def test_a_report_for_each_host():
    reports = parse(
        syslog("NVRM: The NVIDIA GPU 0000:3b:00.0", "gpu1"),
        syslog(xid(13), "gpu2"),
        syslog("NVRM: fallen off the bus and is not responding to commands.", "GPU1.example.org"),
        syslog(BANNER, "gpu2"),
        syslog("eth0: link is up", "gpu3"),
        f"[   12.345678] {xid(48)}",
    )
    found = {report.node: [(e.code, e.pci, e.boot_id is None) for e in report.events] for report in reports}
    assert found == {"gpu1": [(None, PCI, True)], "gpu2": [(13, PCI, False)], "gpu3": [], "given": [(48, PCI, True)]}


def test_a_messages_first_word_is_not_a_host():
    lines = ["[    0.100000] Booting kernel: `x' invalid for parameter", "[    9.100000] my app[7]: segfault at 0"]
    assert [report.node for report in parse(*lines, f"[   12.345678] {XID}")] == ["given"]


def test_a_uuid_holds_for_its_whole_boot_only():
    named = "NVRM: GPU at PCI:0000:3b:00: GPU-a1"
    [report] = parse(*map(syslog, [xid(13), named, xid(31), BANNER, xid(43)]))
    assert [event.uuid for event in report.events] == ["GPU-a1", "GPU-a1", None]


@pytest.mark.parametrize(
    "reboot", [["-- Reboot --"], ["-- Boot 5e1f --"], [syslog(BANNER)], ["-- Boot 5e1f --", syslog(BANNER)]]
)
def test_an_earlier_boots_events_carry_its_id(reboot):
    [report] = parse(syslog(xid(79)), *reboot, syslog(xid(13)))
    old, new = report.events
    assert old.boot_id not in (None, report.boot_id)
    assert new.boot_id is None
    assert report.boot_id == ("5e1f" if "5e1f" in reboot[0] else "a.log:boot-2")
    [report] = parse(syslog(xid(79)), *reboot)
    assert report.events[0].boot_id not in (None, report.boot_id)


@pytest.mark.parametrize(
    "lines",
    [
        [syslog("microcode: updated early"), syslog(BANNER), syslog(XID)],
        ["-- Journal begins at Tue 2026-03-03 --", "-- Boot 5e1f --", syslog(BANNER), syslog(XID)],
        [syslog(XID), "$ cat /proc/version", BANNER],
        [syslog(XID), f"Mar 03 04:05:06 gpu7 app[1]: {BANNER}", syslog("-- Reboot --")],
        [f"[  900.000000] {XID}", "[    1.000000] Linux version 6 invoked oom-killer"],
    ],
)
def test_one_boot_has_no_id(lines):
    [report] = parse(*lines)
    assert (report.boot_id, [event.boot_id for event in report.events]) == (None, [None])


def test_a_log_with_the_newest_line_first():
    [report] = parse(syslog(xid(79), second=50), syslog(xid(48), second=40), "-- Reboot --", syslog(xid(62), second=9))
    assert [(event.code, event.boot_id is None) for event in report.events] == [(62, False), (48, True), (79, True)]


def test_ids_differ_between_files():
    [one], [other] = (parse_kernel_log(XID, "given", file) for file in ("a.log", "b.log"))
    assert one.events[0].id != other.events[0].id


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Node seven logged NVRM: Xid 79 last night.\nThe kernel: it is old.\n",
        "timestamp, index, pci.bus_id\n2026/03/03 04:05:06.123, 0, 00000000:3B:00.0\n",
        "time,node,util\n2026-03-03T04:05:06Z,gpu7,1\n4,812,12345678,0\n",
        '<?xml version="1.0" ?>\n<nvidia_smi_log>\n<gpu id="00000000:3B:00.0">\n</gpu>\n</nvidia_smi_log>\n',
        '# HELP DCGM_FI_DEV_XID_ERRORS Last Xid.\nDCGM_FI_DEV_XID_ERRORS{gpu="0"} 79\nnvidia_gpu:util 1\n',
        json.dumps({"node": "gpu7", "events": [{"code": 79, "text": XID}]}),
        json.dumps({"node": "gpu7", "events": [{"code": 79, "text": XID}]}, indent=2),
        "version: 1\nkernel: 6.8.0\nnvidia: true\n",
        "2026-03-03 04:05:06,123 INFO starting\n[2026-03-03 04:05:06] INFO: started\n",
        decode(random.Random(1).randbytes(50_000) + b"\n[   12.345678] text"),
    ],
    ids=range(11),
)
def test_other_files_are_not_kernel_logs(text):
    assert not looks_like_kernel_log(text)


def test_an_empty_journal_is_a_kernel_log():
    assert looks_like_kernel_log("-- No entries --\n")


PIECES = [*HOSTLESS, *HOSTED, *GREP, *PROGRAMS, *FAULTS, BANNER, "\n", "\n", "{\n", "}", "MESSAGE=", "-- Reboot --\n"]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=8), max_size=30).map("".join), st.text())
def test_any_text_gives_valid_reports(text, file):
    looks_like_kernel_log(text)
    reports = parse_kernel_log(text, "given", file)
    assert reports
    assert msgspec.json.decode(msgspec.json.encode(reports), type=list[Report]) == reports


@pytest.mark.parametrize("filler", [" ", "1", "a", "[", "1-", "a:", "[1.1] ", "#012", "{\n", '"MESSAGE"', "MESSAGE=\n"])
def test_long_repetitive_input_takes_linear_time(filler):
    started = time.process_time()
    for lead in ("", "[", "Mar  3 04:05:06 ", "NVRM: Xid (", "amdgpu: ", "Linux version 1.", '{"MESSAGE":'):
        assert faults(lead + filler * (100_000 // len(filler)) + "!") == []
    assert time.process_time() - started < 10
