import subprocess
import sys

import pytest

from healthguard.adapters.formats.kernel_messages import MessageParser
from healthguard.vendors.base import MAX_TEXT

NOTICE = [
    "NVRM: The NVIDIA GPU 0000:4C:00.0",
    "NVRM: (PCI ID: 10de:2330) installed in this system has",
    "NVRM: fallen off the bus and is not responding to commands.",
]


def feed(*messages):
    parser = MessageParser()
    return [event for number, message in enumerate(messages) if (event := parser.feed(message, number))]


@pytest.mark.parametrize("joint", ["\n", "\\x0a", "#012", "\n          ", " "])
def test_the_notice_in_one_message(joint):
    [event] = feed(joint.join(NOTICE))
    assert (event.kind, event.pci, event.text) == ("fallen_off_bus", "0000:4c:00", " ".join(NOTICE))


def test_the_notice_in_three_messages_with_another_drivers_between():
    [event] = feed(NOTICE[0], "eth0: link is up", *NOTICE[1:])
    assert (event.kind, event.pci, event.id, event.text) == ("fallen_off_bus", "0000:4c:00", 3, " ".join(NOTICE))


def test_a_notice_that_ends_otherwise_is_no_fault_and_lends_no_address():
    unsupported = [NOTICE[0], "NVRM: installed in this system is not supported by the", "NVRM: 580.1 driver release."]
    assert feed(*unsupported) == []
    assert [event.pci for event in feed(*unsupported, NOTICE[2])] == [None]


def test_an_xid_is_not_taken_for_the_rest_of_a_notice():
    [event] = feed(NOTICE[0], "NVRM: Xid (PCI:0000:5d:00): 79, GPU has fallen off the bus.")
    assert (event.kind, event.code, event.pci) == ("xid", 79, "0000:5d:00")


def test_sxid_details_fold_into_their_headline():
    lines = ["SOE HALTED", "Severity 1 Engine instance 00 Sub-engine instance 00", "Data {0x00000000}"]
    first, second = ([f"nvidia-nvswitch{n}: SXid (PCI:0000:c{n}:00.0): 26999, {line}" for line in lines] for n in "12")
    events = feed(first[0], second[1], first[1], second[2], first[2], *first)
    assert [event.text for event in events] == [first[0], second[1], first[0]]


def test_one_failed_start_is_one_event():
    pair = [
        "NVRM: GPU 0000:4c:00.0: RmInitAdapter failed! (0x25:0x51:1400)",
        "NVRM: GPU 0000:4c:00.0: rm_init_adapter failed, device minor number 2",
    ]
    assert [event.text for event in feed(*pair, *pair)] == [pair[0], pair[0]]
    assert [event.kind for event in feed(pair[1])] == ["init_failed"]


def test_events_get_the_uuid_that_the_driver_gave():
    events = feed(
        "NVRM: GPU at PCI:0000:4c:00: GPU-0a1b2c3d-0000-4000-8000-00000000beef",
        "NVRM: Xid (PCI:0000:4c:00): 48, bad memory",
        "NVRM: Xid (PCI:0001:4c:00): 48, bad memory",
    )
    assert [event.uuid for event in events] == ["GPU-0a1b2c3d-0000-4000-8000-00000000beef", None]


def test_text_is_short_and_safe_to_show():
    [event] = feed("NVRM: Xid (PCI:0000:4c:00): 13, name=\x1b[2J\x07, " + "x" * 9000)
    assert event.text.isprintable()
    assert len(event.text) == MAX_TEXT


def test_the_parser_loads_nothing_heavy():
    script = "import sys, healthguard.adapters.formats.kernel_messages, healthguard.catalogue; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "pydantic", "sqlalchemy", "kubernetes"} & set(loaded)
