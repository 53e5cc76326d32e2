import pytest

from healthguard import catalogue
from healthguard.vendors.nvidia.fabric_manager import parse_fabric_manager_log

STARTING = "INFO", "Fabric Manager version 570.133.20 is running with the following configuration options"
STARTED = "INFO", "Successfully configured all the available NVSwitches to route GPU NVLink traffic."
MISMATCH = "ERROR", "fabric manager NVIDIA GPU driver interface version 570.1 don't match with driver version 575.2."
NO_SWITCH = "ERROR", "request to query NVSwitch device information failed with error:WARNING [NV_WARN_NOTHING_TO_DO]"
OTHER = "ERROR", "timeout occurred while waiting for a response"


def sxid(code, severity="fatal"):
    return "ERROR", f"detected NVSwitch {severity} error {code} on fid 0 on NVSwitch pci bus id 00000000:C5:00.0 port 7"


def own(*lines):
    return "".join(f"[Apr 09 2026 11:02:03] [{level}] [tid 91] {text}\n" for level, text in lines)


def journal(*lines, host="gpu7"):
    return "".join(f"Apr 09 11:02:03 {host} nv-fabricmanager[91]: {text}\n" for _, text in lines)


def read(text):
    [report] = parse_fabric_manager_log(text, "given", "fm.log").reports
    return report


@pytest.mark.parametrize("form", [own, journal])
def test_sxids_have_their_class_and_those_before_a_clean_start_are_old(form):
    report = read(form(sxid(20034), STARTING, STARTED, sxid(99001, "non-fatal"), sxid(99002)))
    assert [(one.code, one.pci, catalogue.classify(one), one.boot_id is None) for one in report.events] == [
        (20034, "0000:c5:00", "fatal", False),
        (99001, "0000:c5:00", "degrading", True),
        (99002, "0000:c5:00", "fatal", True),
    ]


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([STARTING, STARTED, STARTING, MISMATCH, OTHER], MISMATCH),
        ([STARTING, MISMATCH, STARTING, OTHER, STARTING], OTHER),
        ([MISMATCH], MISMATCH),
        ([STARTING, MISMATCH, STARTING, STARTED], None),
        ([STARTING, STARTED, OTHER], None),
        ([STARTING, NO_SWITCH], None),
        ([STARTING], None),
    ],
)
def test_a_failed_start_counts_until_a_start_succeeds(lines, cause):
    report = read(own(*lines))
    assert report.signals == ({"fabric_manager_down": 1} if cause else {})
    assert not cause or report.notes["fabric_manager_down"].endswith(cause[1])


def test_a_system_log_names_its_hosts_and_shows_reboots():
    boot = "Apr 09 11:05:00 gpu7 kernel: Linux version 6.8.0 (a@b)\n"
    reports, _ = parse_fabric_manager_log(journal(MISMATCH) + journal(MISMATCH, host="gpu8") + boot, "given", "log")
    assert {report.node: bool(report.signals) for report in reports} == {"gpu7": False, "gpu8": True}


def test_the_start_script_logs_the_cause_under_its_own_name():
    text = journal(MISMATCH).replace("nv-fabricmanager", "nvidia-fabricmanager-start.sh")
    assert read(text).signals == {"fabric_manager_down": 1}


def status(state, *lines):
    return f"* nvidia-fabricmanager.service - NVIDIA\n  Loaded: loaded\n  Active: {state}\n\n{journal(*lines)}"


FAILED = "Apr 09 11:09:00 gpu7 systemd[1]: nvidia-fabricmanager.service: Failed with result 'signal'.\n"


@pytest.mark.parametrize(
    ("text", "is_down", "is_unknown"),
    [
        (journal(STARTED) + FAILED, True, False),
        (journal(STARTED) + FAILED + journal(STARTED), False, False),
        (journal(NO_SWITCH) + FAILED, False, False),
        (FAILED, False, True),
        (status("inactive (dead)", STARTED), True, False),
        (status("active (running)", STARTED), False, False),
        (status("failed (Result: exit-code)", NO_SWITCH), False, False),
        (status("failed (Result: exit-code)"), False, True),
    ],
)
def test_a_service_that_has_ended_is_a_fault_where_it_had_switches(text, is_down, is_unknown):
    [report], problems = parse_fabric_manager_log(text, "given", "log")
    assert (bool(report.signals), bool(problems)) == (is_down, is_unknown)


def test_an_error_that_no_rule_knows_is_quoted():
    assert read(own(STARTED, OTHER)).notes["caveat"].endswith(OTHER[1])
    assert read(own(OTHER, STARTED)).notes == {}


def test_a_failure_of_multicast():
    line = "ERROR", "failed to find the GPU handle 77 in the multicast team request setup 88."
    assert [catalogue.classify(event) for event in read(own(line)).events] == ["degrading"]


def test_a_fatal_error_of_a_gpus_link():
    lines = [("ERROR", f"Fabric Manager detected GPU NVL {word} error on :") for word in ("Non Fatal", "Fatal")]
    assert [catalogue.classify(event) for event in read(own(*lines)).events] == ["fatal"]


def test_a_line_without_its_prefix_is_read_and_a_code_that_is_cut_short_is_not():
    assert [event.code for event in read(sxid(20034)[1]).events] == [20034]
    assert read(own(STARTED, sxid(20034)).partition("34 on")[0]).events == []


@pytest.mark.parametrize(
    "text",
    [
        "[2026-04-09 11:02:03.1] [web] [error] [tid 5] no route\n",
        own(("INFO", "IMEX version 570.133.20 is running with the following configuration options")),
        "[ 12.5] nvidia-nvswitch0: open (major=510)\n-- Reboot --\n",
    ],
)
def test_other_logs_are_not_taken_for_it(text):
    assert parse_fabric_manager_log(text, "given", "log") is None


def test_a_system_log_may_lack_the_process_id():
    assert [event.code for event in read(journal(sxid(20034)).replace("[91]", "")).events] == [20034]
