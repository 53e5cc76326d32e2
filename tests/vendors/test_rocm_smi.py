import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from healthguard.model.report import Gpu
from healthguard.vendors.amd.rocm_smi import parse_rocm_smi

OLD = {
    "Temperature (Sensor edge) (C)": "51.0",
    "Temperature (Sensor junction) (C)": "64.0",
    "Temperature (Sensor mem) (C)": "58.0",
    "Average Graphics Package Power (W)": "188.0",
    "GPU use (%)": "73",
    "sclk clock speed:": "(1650Mhz)",
    "vram Total Memory (B)": "1024",
    "pcie clock level": "0 (2.5GT/s x1)",
}
NEW = {
    "Temperature (Sensor edge) (C)": "N/A",
    "Temperature (Sensor junction) (C)": "64.0",
    "Temperature (Sensor memory) (C)": "58.0",
    "Average Graphics Package Power (W)": "N/A (Secondary die)",
    "Current Socket Graphics Package Power (W)": "188.0",
    "GPU use (%)": 73,
    "sclk clock speed:": "(1650Mhz)",
    "VRAM Total Memory (B)": "1024",
    "VIS_VRAM Total Memory (B)": "256",
}
METRICS = {
    "temperature_edge (C)": "65535",
    "temperature_hotspot (C)": "64",
    "temperature_mem (C)": "58",
    "current_socket_power (W)": "188",
    "average_gfx_activity (%)": "73",
    "current_gfxclk (MHz)": "1650",
    "VRAM Total Memory (B)": "1024",
}
SIGNALS = {
    "temperature": 64,
    "temperature_is_hot_spot": 1,
    "memory_temperature": 58,
    "power": 188,
    "util": 0.73,
    "sm_clock": 1650,
    "memory_total": 1024,
}


def read(text):
    reports, problems = parse_rocm_smi(text, "n", "saved")
    return [gpu for report in reports for gpu in report.gpus], [problem.cause for problem in problems]


@pytest.mark.parametrize("card", [OLD, NEW, METRICS])
def test_each_spelling_reads_the_same(card):
    identity = {"PCI Bus": "0000:C5:00.0", "Card series": "Instinct MI210", "Unique ID": "0xab", "Serial Number": "N/A"}
    text = (
        f"WARNING: a device is in a low-power state\n{json.dumps({'card2': card})}\n{json.dumps({'card2': identity})}"
    )
    assert read(text) == ([Gpu(None, 2, "0000:c5:00", "Instinct MI210", signals=SIGNALS)], [])


def test_the_edge_is_used_where_there_is_no_hot_spot():
    [gpu], _ = read(json.dumps({"card0": OLD | {"Temperature (Sensor junction) (C)": "0.0"}}))
    assert (gpu.signals["temperature"], gpu.signals["temperature_is_hot_spot"]) == (51, 0)


@pytest.mark.parametrize(("value", "cause"), [("N/A", "card0 has no reading"), ("7 parsecs", "card0, GPU use")])
def test_a_card_that_cannot_be_read_is_named_and_hides_no_other(value, cause):
    gpus, causes = read(json.dumps({"card0": {"GPU use (%)": value}, "card1": NEW}))
    assert (gpus[1].signals, causes[0].startswith(cause)) == (SIGNALS, True)


TWO = json.dumps({"card0": NEW, "card1": NEW}, indent=1)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(TWO.index('"card1"'), len(TWO) - 1))
def test_json_that_is_cut_short_says_so_and_keeps_its_start(end):
    gpus, causes = read(TWO[:end])
    assert (gpus[0].signals, causes[0]) == (SIGNALS, "the JSON is cut off")
    assert gpus[-1].signals.items() <= SIGNALS.items()


@pytest.mark.parametrize(
    ("text", "is_hot_spot"),
    [
        (
            "Device  Node  IDs  Temp  Power  Partitions  SCLK  MCLK  Fan  Perf  PwrCap  VRAM%  GPU%\n"
            "  (DID, GUID)  (Junction)  (Socket)  (Mem, Compute, ID)\n=====\n"
            "3  5  0x74a1,  1234  64.0°C  188.0W  NPS1, SPX, 0  1650Mhz  900Mhz  0%  auto  750.0W  12%  73%\n=====\n",
            1,
        ),
        (
            "GPU  Temp (DieEdge)  AvgPwr  SCLK  MCLK  Fan  Perf  PwrCap  VRAM%  GPU%\n"
            "3  64.0c  188.0W  1650Mhz  900Mhz  0%  auto  750.0W  12%  73%",
            0,
        ),
        (
            "GPU[3]\t\t: Temperature (Sensor junction) (C): 64.0\nGPU[3]\t\t: GPU use (%): 73\n"
            "GPU[3]\t\t: Average Graphics Package Power (W): 188.0\nGPU[3] : Max Graphics Package Power (W): 750.0\n",
            1,
        ),
    ],
)
def test_the_table_and_the_text_read_like_the_json(text, is_hot_spot):
    signals = {"temperature": 64, "temperature_is_hot_spot": is_hot_spot, "power": 188, "power_limit": 750}
    assert read(text) == ([Gpu(index=3, signals=signals | {"util": 0.73})], [])


def test_a_card_that_sleeps_is_named_and_is_no_gap():
    text = f"WARNING: a device is in a low-power state\n{json.dumps({'card0': NEW, 'card1': {'GPU use (%)': 'N/A'}})}"
    [report], problems = parse_rocm_smi(text, "n", "saved")
    assert (report.notes["caveat"].startswith("No reading from card1."), problems) == (True, [])
