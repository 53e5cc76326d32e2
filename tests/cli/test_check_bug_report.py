import gzip
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from healthguard.adapters.formats.saved import parse_saved
from healthguard.model.errors import InputError
from tests.cli.saved_texts import (
    ADDRESSES,
    BANNER,
    FAILED,
    RULE,
    bug_report,
    gathered,
    ibstat,
    labelled,
    links,
    listed,
    query,
    syslog,
    xid,
)

WRAPPED = "[ 7200.000000] audit: type=1400 denied\n"
"""A dmesg that has lost its start. It shows that the boot was at 10:00 or before."""
SWITCH = f"{RULE}/usr/bin/lspci -nn\n\n07:00.0 Bridge [0680]: NVIDIA Corporation Device [10de:1af1] (rev a1)\n"


def verdict(cli, text):
    result = cli("check", "-", "--json", stdin=text)
    (node,) = result.json["nodes"]
    return result.code, node


def rules(node):
    return [finding["rule"] for finding in node["findings"]]


def events(text):
    """The count of the present boot's events, and of earlier ones."""
    found = [event for report in parse_saved(text, "n", "f", {}).reports for event in report.events]
    return tuple(sum(event.count for event in found if bool(event.boot_id) == is_old) for is_old in (False, True))


def test_each_part_is_read_and_quoted_faults_are_not(cli):
    text = bug_report(nvlink=links(2), more=f"{RULE}/usr/sbin/ibstat\n\n{ibstat()}\n/usr/sbin/iblinkinfo -C mlx5_4\n\n")
    code, node = verdict(cli, text)
    assert (code, node["node"], node["events"], node["unread"]) == (0, "gpu21", [], [])
    assert [(gpu["pci"], gpu["signals"]["nvlinks_up"]) for gpu in node["gpus"]] == [
        *zip(ADDRESSES, (12, 10, 12, 12), strict=True)
    ]
    assert [finding["rule"] for finding in node["pending"]] == ["nvlink-down"]
    assert [port["name"] for port in node["ports"]] == ["mlx5_4/1"]
    assert node["caveats"][0] == "The bug report is from Fri Jan  2 12:00:00 CET 2026."


@pytest.mark.parametrize(
    "save",
    [
        lambda text: b"".join(gzip.compress(part.encode()) for part in re.split(f"(?={RULE})", text)),
        lambda text: gzip.compress(text.encode())[:-30],
        lambda text: text.encode().replace(b"AAECAwQF", bytes(range(256)) * 50),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: "me@laptop:~$ zcat nvidia-bug-report.log.gz\n" + text,
        lambda text: re.sub("(?m)^", "> ", text),
        lambda text: re.sub("(?m)^", "    ", text),
        lambda text: labelled("gpu21", text),
        lambda text: gathered("gpu21", text),
    ],
)
def test_a_report_reads_the_same_however_it_was_saved(cli, save):
    code, node = verdict(cli, save(bug_report(dmesg=BANNER + xid(119), smi=query(errors=3))))
    assert (code, node["node"], len(node["gpus"]), len(node["events"])) == (2, "gpu21", 4, 1)
    assert sorted(rules(node)) == ["fatal-xid", "uncorrectable-ecc"]


def test_bytes_that_are_no_text_do_not_spoil_a_journal_in_another_language(cli):
    text = bug_report(dmesg=WRAPPED, logs=[("journalctl -b -0", xid(79, syslog("1月 02 10:30:00")))])
    assert verdict(cli, text.encode().replace(b"AAECAwQF", b"\xff\xfe"))[0] == 2


@given(st.integers(0, 4), st.integers(0, 4), st.integers(0, 4), st.booleans(), st.booleans())
@settings(max_examples=40)
def test_an_event_counts_once_and_in_its_own_boot(now, lost, before, has_journal, has_file):
    old, new = xid(79, syslog("Dec 30 23:00:00")), xid(79, syslog("Jan  2 11:00:00"))
    logs = [(f"/var/log/{name}", old * before + new * (lost + now)) for name in ("messages", "kern.log") if has_file]
    logs += [("journalctl -b -0", new * (lost + now)), ("journalctl -b -1", old * before)] * has_journal
    text = bug_report(dmesg=(WRAPPED if lost else BANNER) + xid(79, "[ 7300.000000]") * now, logs=logs)
    assert events(text) == ((lost + now, before) if logs else (now, 0))


@pytest.mark.parametrize(
    ("dmesg", "time", "date", "code"),
    [
        (WRAPPED, "Jan  2 10:30:00", "Fri Jan  2 12:00:00 CET 2026", 2),
        (WRAPPED, "2026-01-02T10:30:00.1+01:00", "2026年 01月 02日 星期五 12:00:00 CST", 2),
        (WRAPPED, "Jan  2 10:30:00", "Fri 02 Jan 2026 12:00:00 PM +04", 2),
        (WRAPPED, "Jan  2 10:30:00", "pe 2.1.2026 12.00.00 +0200", 0),
        (WRAPPED, "Jan  2 09:55:00", "Fri Jan  2 12:00:00 CET 2026", 0),
        (WRAPPED, "Dec 31 11:00:00", "Fri Jan  2 12:00:00 PM CET 2026", 0),
        (BANNER + WRAPPED, "Jan  2 10:30:00", "Fri Jan  2 12:00:00 CET 2026", 0),
        ("", "Jan  2 10:30:00", "Fri Jan  2 12:00:00 CET 2026", 0),
    ],
)
def test_a_fault_that_only_a_file_has_needs_a_time_in_the_present_boot(cli, dmesg, time, date, code):
    got, node = verdict(cli, bug_report(dmesg=dmesg, logs=[("/var/log/kern.log", xid(79, syslog(time)))], date=date))
    assert (got, len(node["events"])) == (code, 1)
    assert ("does not go back to the boot" in node["caveats"][0]) == (BANNER not in dmesg)


@pytest.mark.parametrize(
    ("said", "rule"),
    [
        (FAILED, "driver-failed"),
        ("No devices were found\n", "driver-failed"),
        ("Failed to initialize NVML: Driver/library version mismatch\n", "driver-failed"),
        ("/usr/bin/nvidia-smi: symbol lookup error: undefined symbol\n", "driver-failed"),
        ("Unable to determine the device handle for GPU0000:3B:00.0: Unknown Error\n", "gpu-lost"),
    ],
)
def test_a_failure_of_nvidia_smi_is_the_finding(cli, said, rule):
    code, node = verdict(cli, bug_report(smi=said, nvlink=said))
    assert (code, rules(node), node["unread"]) == (2, [rule], [])


def test_an_error_of_the_other_commands_is_no_fault(cli):
    more = (
        f"{RULE}/usr/sbin/ibstat\n\nibpanic: [9] main: stat of IB device 'mlx5_0' failed: No such file or directory\n"
    )
    code, node = verdict(cli, bug_report(nvlink="No devices were found\n", more=more))
    assert (code, node["unread"]) == (0, [])


@pytest.mark.parametrize(
    ("end", "code"),
    [("dmesg:", 3), ("/usr/bin/nvidia-smi --query\n", 3), ("GPU 00000000:5E", 3), ("Link 7", 3), ("AAEC", 0)],
)
def test_a_cut_off_report_is_healthy_only_if_the_gpus_were_read(cli, end, code):
    text = bug_report(nvlink=links())
    got, node = (
        verdict(cli, text[: text.rindex(end) + len(end)]) if end != "dmesg:" else verdict(cli, text.split(end)[0])
    )
    assert (got, node["pending"]) == (code, [])
    assert "cut off" in str(node["unread"] or node["caveats"])


@given(st.data())
@settings(max_examples=60)
def test_no_cut_hides_an_earlier_fault_or_invents_one(data):
    text = bug_report(dmesg=BANNER + xid(119), nvlink=links())
    end = data.draw(st.integers(text.index("Date:"), len(text)))
    try:
        reports = parse_saved(text[:end], "n", "f", {}).reports
    except InputError:
        reports = []
    codes = [event.code for report in reports for event in report.events]
    assert codes == [119] if xid(119) in text[:end] else codes in ([], [119])
    assert not any(report.signals.get("driver_failed") for report in reports)
    assert {gpu.signals.get("nvlinks_up", 12) for report in reports for gpu in report.gpus or ()} <= {12}


def test_a_report_in_safe_mode_is_unknown(cli):
    code, node = verdict(cli, re.sub(r"(?s)/usr/bin/nvidia-smi.*Units : 0", "Skipping nvidia-smi", bug_report()))
    assert (code, node["state"]) == (3, "unknown")
    assert "no `nvidia-smi --query`" in node["unread"][0]["cause"]


@pytest.mark.parametrize(("revision", "excluded", "code"), [("ff", "No", 2), ("a1", "No", 3), ("a1", "Yes", 0)])
def test_a_gpu_that_only_the_kernel_lists(cli, revision, excluded, code):
    more = listed(f"/proc/driver/nvidia/./gpus/{ADDRESSES[1]}.0/information", f"GPU Excluded:\t {excluded}\n")
    more += f"{RULE}/usr/bin/lspci -nn\n\n5e:00.0 3D controller [0302]: NVIDIA Corporation GA100 (rev {revision})\n"
    got, node = verdict(cli, bug_report(smi=query(gpus=1), more=more))
    assert (got, rules(node)) == (code, ["gpu-lost"] * (code == 2))
    assert (ADDRESSES[1] in str(node["unread"])) == (code == 3)


@pytest.mark.parametrize(("state", "bus", "code"), [("failed", SWITCH, 2), ("failed", "", 0), ("active", SWITCH, 0)])
def test_fabric_manager_must_run_only_where_there_is_a_switch(cli, state, bus, code):
    status = f"{RULE}/usr/bin/systemctl status nvidia-fabricmanager.service\n     Active: {state} since today\n"
    got, node = verdict(cli, bug_report(more=bus + status))
    assert (got, rules(node)) == (code, ["fabric-manager-down"] * (code == 2))


@pytest.mark.parametrize(
    "message",
    [
        "detected NVSwitch fatal error 24007 on fid 0 on NVSwitch pci bus id 00000000:07:00.0 physical id 2 port 4",
        "fabric manager NVIDIA GPU driver interface version 550.54.15 don't match with driver version 550.90.07",
    ],
)
@pytest.mark.parametrize(("day", "code"), [("Jan 02 2026", 2), ("Dec 02 2025", 0)])
def test_fabric_managers_log_counts_from_the_boot(cli, message, day, code):
    log = listed("/var/log/fabricmanager.log", f"[{day} 11:00:00] [ERROR] [tid 81] {message}\n")
    assert verdict(cli, bug_report(dmesg=BANNER + WRAPPED, more=log))[0] == code


def test_reports_of_two_nodes_in_one_stream(cli):
    text = bug_report(host="gpu1", dmesg=BANNER + xid(79)).split("AAEC")[0] + bug_report(host="gpu2")
    nodes = cli("check", "-", "--json", stdin=text).json["nodes"]
    assert {node["node"]: node["state"] for node in nodes} == {"gpu1": "unhealthy", "gpu2": "healthy"}


def test_a_flood_of_the_drivers_messages_hides_no_event_and_no_count():
    flood = "".join(f"[ {n}.000000] NVRM: nvAssertFailedNoLog: Assertion failed @ a.c:{n}\n" for n in range(300))
    assert events(bug_report(dmesg=BANNER + flood + xid(13) * 150 + xid(79) + xid(13) * 150 + flood)) == (301, 0)


@pytest.mark.parametrize(("mode", "pending"), [("Enabled", 0), ("Disabled", 4)])
def test_mig_explains_links_that_are_all_off(cli, mode, pending):
    smi = query().replace("    ECC Errors", f"    MIG Mode\n        Current : {mode}\n    ECC Errors")
    code, node = verdict(cli, bug_report(smi=smi, nvlink=links().replace("25 GB/s", "<inactive>")))
    assert (code, [one["rule"] for one in node["pending"]]) == (0, ["nvlink-down"] * pending)


def test_an_adapter_that_is_not_in_use_is_no_fault(cli):
    code, node = verdict(cli, bug_report(more=f"{RULE}/usr/sbin/ibstat\n\n{ibstat('Down')}"))
    assert (code, node["pending"], len(node["ports"])) == (0, [], 1)


@pytest.mark.parametrize(
    ("dmesg", "code"), [("NVRM: loading NVIDIA UNIX Kernel Module", 0), (xid(79, "").strip(), 2), ("nouveau: GM107", 3)]
)
def test_without_nvidia_smi_the_logs_of_a_loaded_driver_are_judged(cli, dmesg, code):
    text = bug_report(dmesg=f"{BANNER}[ 9.100000] {dmesg}\n")
    text = re.sub(r"(?s)/usr/bin/nvidia-smi.*Units : 0", "Skipping nvidia-smi output (nvidia-smi not found)", text)
    assert verdict(cli, text)[0] == code


@pytest.mark.parametrize(
    ("other", "code"),
    [
        ("GA100 (rev ff)", 2),
        ("GA100 (rev a1)", 3),
        ("GA100 (rev a1)\n\tKernel driver in use: vfio-pci", 0),
        ("GF119 (rev ff)", 0),
    ],
)
def test_a_gpu_that_only_the_bus_has_counts_if_another_of_its_model_works(cli, other, code):
    line = "0000:{}:00.0 3D controller [0302]: NVIDIA Corporation {}\n"
    bus = f"{RULE}/usr/bin/lspci -nnDv\n\n{line.format('3b', 'GA100 (rev a1)')}{line.format('5e', other)}"
    assert verdict(cli, bug_report(smi=query(gpus=1), more=bus))[0] == code


def test_a_report_that_ends_after_its_last_gpu_is_judged(cli):
    assert verdict(cli, bug_report().partition("/usr/bin/nvidia-smi --query --unit")[0])[0] == 0


def test_a_card_that_needs_no_fabric_manager_is_not_blamed_for_it(cli):
    line = "[Jan 02 2026 11:00:00] [ERROR] [tid 8] failed to initialize fabric manager\n"
    text = bug_report(dmesg=BANNER + WRAPPED, more=listed("/var/log/fabricmanager.log", line))
    assert [verdict(cli, text.replace("A100-SXM4-80GB", model))[0] for model in ("L40S", "B200")] == [0, 2]
