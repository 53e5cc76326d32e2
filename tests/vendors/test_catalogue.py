import pytest
from hypothesis import given
from hypothesis import strategies as st

from healthguard.catalogue import KINDS, classify, code_of, depends_on_text, describe, first_repair, is_recovery, lookup
from healthguard.model.events import EventClass, FirstRepair
from healthguard.model.report import Event
from healthguard.vendors.amd.faults import known_errors


def xid(code, body=None):
    return Event("xid", code=code, text=body and f"NVRM: Xid (PCI:0000:3b:00): {code}, {body}")


def sxid(code, body):
    return Event("sxid", code=code, text=f"nvidia-nvswitch1: SXid (PCI:0000:c4:00.0): {code}, {body}")


def link(word, register=0):
    return f"UNIT  {word}  XC0 i0 Link 05 ({register:#010x} 0x00000000 0x00000000 0x00000000)"


def registers(*values):
    return f"NVLink: fatal error detected on link 3({', '.join(map(hex, (*values, 0, 0, 0, 0, 0, 0, 0)[:7]))})"


def change(old, new):
    return f"GPU recovery action changed from {old:#x} (Before) to {new:#x} (After)"


@pytest.mark.parametrize(
    ("expected", "codes"),
    [
        ("fatal", [46, 48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 150, 151, 154, 158]),
        ("degrading", [63, 92, 109, 144, 145, 146, 149]),
        ("application", [13, 31, 43, 68, 94, 137]),
        ("benign", [45, 121, 147, 148]),
        ("unknown", [None, 61, 123, 999]),
    ],
)
def test_codes_without_text(expected, codes):
    assert {code: classify(xid(code)) for code in codes} == dict.fromkeys(codes, expected)


def test_the_tables_are_whole():
    tables = {name: kind.codes() for name, kind in KINDS.items() if kind.codes}
    assert {name: len(table) for name, table in tables.items()} == {"xid": 115, "sxid": 93}
    numbered = [(kind, code, meaning) for kind, table in tables.items() for code, meaning in table.items()]
    for kind, code, meaning in [*numbered, *(("amd", None, meaning) for _, meaning in known_errors())]:
        assert meaning.event_class is not EventClass.UNKNOWN
        assert 10 < len(meaning.description) <= 80
        assert meaning.first_repair is FirstRepair.NONE or meaning.event_class in ("fatal", "degrading")
        if code is not None:
            assert lookup(kind, code) == meaning
            assert classify(Event(kind, code=code)) is meaning.event_class


def test_remedies():
    assert [first_repair(xid(code)) for code in (13, 48, 63, 79, 999)] == ["none", "reset", "reset", "reboot", "none"]
    assert [first_repair(Event("sxid", code=code)) for code in (20034, 23001, 19084)] == ["reset", "reboot", "reboot"]


def test_descriptions():
    assert describe(xid(79)) == "Xid 79: the GPU has fallen off the bus"
    assert describe(Event("fallen_off_bus")) == "the GPU has fallen off the bus"
    assert describe(xid(154, change(0, 2))) == "Xid 154: the driver asks for a reboot of the node"
    assert describe(Event("sxid", code=7)) == "SXid 7: an error that is not in the catalogue"


def test_only_nvidias_faults_have_codes():
    kinds = ("xid", "sxid", "fallen_off_bus", "amd", "init_failed", "gpu_reset")
    assert [code_of(Event(kind, code=5)) for kind in kinds] == [("xid", 5), ("sxid", 5), ("xid", 79), None, None, None]


def test_what_is_no_fault_is_benign():
    assert classify(Event("gpu_reset", code=79)) is EventClass.BENIGN


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("NVLink: fatal error detected on link 3", "fatal"),
        (registers(0), "fatal"),
        (registers(1 | 1 << 23 | 1 << 30), "benign"),
        (registers(1 | 1 << 4), "fatal"),
        (registers(1, 0, 1 << 16), "fatal"),
        (registers(1, 0, 0, 0, 1 << 20 | 1 << 29), "degrading"),
        (registers(0, 0, 0, 0, 1 << 20 | 1 << 21), "fatal"),
        (registers(1, 0, 0, 0, 0, 0, 1), "fatal"),
    ],
)
def test_xid_74_follows_its_registers(body, expected):
    assert classify(xid(74, body)) == expected


@pytest.mark.parametrize(
    ("code", "fatal", "nonfatal"),
    [
        *((code, "fatal", "benign") for code in (144, 145, 146, 149)),
        *((code, "benign", "benign") for code in (147, 148)),
        (150, "fatal", "degrading"),
    ],
)
def test_blackwell_link_errors_follow_their_word(code, fatal, nonfatal):
    assert classify(xid(code, link("Fatal"))) == fatal
    assert classify(xid(code, link("Nonfatal"))) == nonfatal
    assert depends_on_text("xid", code) == (fatal != nonfatal)


@pytest.mark.parametrize(
    ("register", "expected"),
    [(0x026005C6, "degrading"), (0x02800011, "degrading"), (0x025005C6, "fatal"), (0x02600006, "fatal")],
)
def test_two_causes_of_a_lost_link_need_no_reset(register, expected):
    assert classify(xid(149, link("Fatal", register))) == expected
    assert classify(xid(145, link("Fatal", register))) == "fatal"


@pytest.mark.parametrize(
    ("value", "expected", "step"),
    [
        (0, "benign", "none"),
        (1, "fatal", "reset"),
        (2, "fatal", "reboot"),
        (3, "fatal", "none"),
        (4, "fatal", "reset"),
        (5, "degrading", "none"),
        (7, "fatal", "reboot"),
        (16, "unknown", "none"),
    ],
)
@pytest.mark.parametrize("old", [0, 2])
def test_xid_154_follows_its_second_value(old, value, expected, step):
    event = xid(154, change(old, value))
    assert (classify(event), first_repair(event), is_recovery(event)) == (expected, step, value == 0)


def test_only_a_worded_154_is_a_recovery():
    assert not is_recovery(xid(154))
    assert not is_recovery(xid(79, change(1, 0)))


NAMES = st.text(max_size=15) | st.sampled_from(
    ["Fatal", "Nonfatal", "x, Nonfatal", "x, Fatal", "a, B Fatal XC0", "to 0x0 (None)", "(0x1, 0x0)", "name=, Fatal"]
)
WORDED = [
    (145, link("Nonfatal")),
    (145, link("Fatal")),
    (149, link("Fatal", 0x026005C6)),
    (149, "words of a later driver"),
    (154, change(0, 1)),
    (154, change(1, 0)),
    (74, registers(1)),
    (74, "NVLink: fatal error detected on link 3"),
]


@pytest.mark.parametrize(("code", "body"), WORDED)
@given(name=NAMES)
def test_a_process_name_changes_nothing(code, body, name):
    named, plain = xid(code, f"pid=7, name={name}, {body}"), xid(code, body)
    assert (classify(named), describe(named)) == (classify(plain), describe(plain))


@pytest.mark.parametrize(
    ("code", "headline", "severity", "expected"),
    [
        (20034, "Fatal, Link 2 down", 1, "fatal"),
        (20012, "Non-fatal, Link 2 CRC", 0, "degrading"),
        (12028, "Non-fatal, Link 2 PRIV", 0, "application"),
        (29999, "Fatal, something new", 1, "fatal"),
        (29999, "Non-fatal, something new", 0, "degrading"),
    ],
)
def test_sxid_details_agree_with_their_headline(code, headline, severity, expected):
    assert classify(sxid(code, headline)) == expected
    assert classify(sxid(code, f"Severity {severity} Engine instance 02 Sub-engine instance 00")) == expected
    assert classify(sxid(code, "Data {0x00000001, 0x00000000}")) == (expected if lookup("sxid", code) else "benign")


def test_an_unlisted_sxid_without_a_verdict_is_unknown():
    assert classify(sxid(29999, "something new")) is EventClass.UNKNOWN


def test_a_failed_start_is_fatal_unless_memory_ran_out():
    failed = "NVRM: GPU 0000:3b:00.0: RmInitAdapter failed! (0x25:{}:1400)"
    assert classify(Event("init_failed")) == "fatal"
    assert classify(Event("init_failed", text=failed.format("0x65"))) == "fatal"
    assert classify(Event("init_failed", text=failed.format("0x51"))) == "degrading"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{3}uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!", "fatal"),
        ("socket: 1, die: 0, 10 new uncorrectable hardware errors detected in umc block", "fatal"),
        ("poison is consumed by client 4, kick off gpu reset flow", "fatal"),
        ("RAS records:300 exceed threshold:256", "fatal"),
        ("GPU reset(2) failed", "fatal"),
        ("RAS records:240 exceeds 90% of threshold:256", "degrading"),
        ("GPU reset begin!", "degrading"),
        ("ring comp_1.2.0 timeout, signaled seq=5, emitted seq=7", "application"),
        ("[gfxhub0] no-retry page fault (src_id:0, for process GPU reset begin!)", "application"),
        ("3 correctable hardware errors detected in umc block", "benign"),
        ("0 uncorrectable hardware errors detected in umc block", "unknown"),
        ("0 new uncorrectable hardware errors detected in umc block", "unknown"),
    ],
)
def test_amd_errors(body, expected):
    assert classify(Event("amd", text=f"amdgpu 0000:3b:00.0: amdgpu: {body}")) == expected


def test_a_policy_moves_codes():
    moved = {("xid", code): EventClass.FATAL for code in (109, 145, 154, 999)} | {("xid", 79): EventClass.DEGRADING}
    for event in (xid(109), xid(999), xid(145), xid(145, link("Nonfatal")), xid(154, change(0, 5))):
        assert classify(event, moved) is EventClass.FATAL
    assert classify(xid(154, change(1, 0)), moved) is EventClass.BENIGN
    assert classify(Event("fallen_off_bus"), moved) is EventClass.DEGRADING
    assert classify(Event("sxid", code=109), moved) is EventClass.UNKNOWN


@given(
    st.sampled_from([name for name, kind in KINDS.items() if kind.is_fault]),
    st.none() | st.integers(0, 200),
    st.none() | st.text(),
)
def test_any_event_is_judged_in_one_line(kind, code, text):
    event = Event(kind, code=code, text=text)
    assert classify(event) in EventClass
    assert describe(event).isprintable()
