import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from healthguard.vendors.base import AS_DESIGNED
from healthguard.vendors.nvidia.smi_nvlink import parse_nvlink

SXM, PCIE = "NVIDIA H200", "NVIDIA H100 PCIe"
NONE_ACTIVE = "NVML: Unable to retrieve NVLink information as all links are inActive\n"


def heading(index, model=SXM):
    return f"GPU {index}: {model} (UUID: GPU-0a0b0c0d-1234-5678-9abc-{index:012})\n"


def status(*gpus, model=SXM):
    """Each GPU is a string with `+` for an active link and `-` for an inactive one."""
    shown = {"+": "26.562 GB/s", "-": "<inactive>"}
    return "".join(
        heading(index, model) + ("".join(f"\t Link {n}: {shown[up]}\n" for n, up in enumerate(links)) or NONE_ACTIVE)
        for index, links in enumerate(gpus)
    )


def read(text):
    reports, problems = parse_nvlink(text, "n", "saved")
    gpus = [gpu for one in reports if not one.source.endswith(AS_DESIGNED) for gpu in one.gpus]
    return [gpu.signals.get("nvlinks_up") for gpu in gpus], [one.cause for one in problems]


def designed(text):
    """How many links each GPU that lacks some should have."""
    reports = [one for one in parse_nvlink(text, "n", "saved").reports if one.source.endswith(AS_DESIGNED)]
    return {gpu.index: gpu.signals["nvlinks_up"] for one in reports for gpu in one.gpus}


@pytest.mark.parametrize(
    "paste",
    [
        str,
        str.lower,
        str.upper,
        lambda text: " ".join(text.split()),
        lambda text: text.replace("<", "&lt;").replace(">", "&gt;").replace("\n", "<br>"),
        lambda text: text.replace("26.562 GB/s", "active").replace("<inactive>", "inactive"),
        lambda text: text.replace("\t Link 1: <inactive>\n", ""),
    ],
)
def test_each_kind_of_paste_reads_the_same(paste):
    assert read(paste(status("++++", "+-++", "++++"))) == ([4, 3, 4], [])


def test_the_inactive_links_are_named_and_the_gpus_are_identified():
    [report, _], _ = parse_nvlink(status("++++", "+-+-", "++++", ""), "n", "saved")
    assert "GPU 1: 1, 3; GPU 3: all" in report.notes["caveat"]
    assert (report.gpus[1].index, report.gpus[1].uuid[-2:], report.gpus[1].model) == (1, "01", SXM)


@pytest.mark.parametrize("uuid", ["GPU-xxx", "GPU-00000000-0000-0000-0000-000000000000"])
def test_a_placeholder_for_the_uuid_does_not_merge_gpus(uuid):
    text = "".join(f"GPU {index}: {SXM} (UUID: {uuid})\n Link 0: 25 GB/s\n" for index in range(2))
    assert [gpu.uuid for gpu in parse_nvlink(text, "n", "saved").reports[0].gpus] == [None, None]


@pytest.mark.parametrize("gpus", [("----", "----"), ("", ""), ("++--", "++--")])
@pytest.mark.parametrize("model", [PCIE, "NVIDIA H200 NVL", "NVIDIA RTX A6000", "NVIDIA GH200 480GB", "NVIDIA H800"])
def test_links_without_a_bridge_are_no_fault(gpus, model):
    assert read(status(*gpus, model=model)) == ([gpus[0].count("+")] * 2, [])
    assert designed(status(*gpus, model=model)) == {}


@pytest.mark.parametrize(
    ("model", "gpus", "links"),
    [
        (SXM, ["++-"], {0: 3}),
        (SXM, ["++-", "++-"], {0: 3, 1: 3}),
        (SXM, ["+++", "++-"], {1: 3}),
        (SXM, ["++", "++", "", ""], {2: 2, 3: 2}),
        ("NVIDIA A100-SXM4-40GB", ["", ""], {}),
        ("NVIDIA A100-SXM4-40GB", [""] * 4, dict.fromkeys(range(4), 12)),
        ("NVIDIA GB200", ["", ""], {0: 18, 1: 18}),
        ("Tesla V100-SXM2-16GB", ["++++--", "++++++"], {0: 6}),
        ("Tesla V100-SXM2-16GB", ["++++--", "++++--", "+++++-", "+++++-"], {}),
    ],
)
def test_a_board_that_is_wired_for_a_link_should_have_it(model, gpus, links):
    assert designed(status(*gpus, model=model)) == links


def test_one_gpu_in_a_virtual_machine_has_no_links():
    assert (read(status("")), designed(status(""))) == (([0], []), {})
    assert designed(heading(2) + NONE_ACTIVE) == {2: 18}


def test_a_later_node_does_not_hide_an_earlier_one():
    assert "GPU 0 has fewer active links here" in read(status("+-", model=PCIE) + status("++", model=PCIE))[1][0]


def test_error_counters_beside_the_status_and_other_options():
    old = " Link 0: Replay Errors: 5\n Link 0: Recovery Errors: 1\n Link 1: CRC Errors: 30\n"
    new = " Link 0: Tx packets: 99\n Link 0: FEC Errors - 0: 777\n Link 0: Link recovery failed events: 2\n"
    other = heading(0) + " Link 0, P2P is supported: true\n" + heading(1) + " Link 0: Remote Device 0:5:0.0: Link 3\n"
    text = status("++", "++") + heading(0) + old + heading(1) + new + other
    [links, errors], problems = parse_nvlink(text, "n", "saved")
    assert ([gpu.signals for gpu in links.gpus], problems) == ([{"nvlinks_up": 2}] * 2, [])
    assert [gpu.signals for gpu in errors.gpus] == [
        {"nvlink_errors": 36, "nvlink_recoveries": 1},
        {"nvlink_recovery_failures": 2},
    ]
    assert "GPU 0 has 36" in errors.notes["caveat"]


def test_a_list_of_gpus_is_not_this_format():
    assert read(heading(0) + heading(1)) == ([], [])


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(len(heading(3)), len(status("++++")) - 2))
def test_a_paste_that_is_cut_short_blames_no_link_and_hides_none(kept):
    whole = status("++++", "+-++", "++++", "++++")
    counts, causes = read(whole[: whole.index("GPU 3") + kept])
    assert counts in ([4, 3, 4], [4, 3, 4, None])
    assert "GPU 3 are cut off" in causes[0]
