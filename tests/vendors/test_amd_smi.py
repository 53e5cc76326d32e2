import json

import pytest

from healthguard.model.errors import InputError
from healthguard.model.report import Gpu
from healthguard.vendors.amd.smi import parse_amd_identities, parse_amd_smi, parse_saved

METRIC = {
    "gpu": 0,
    "usage": {"gfx_activity": {"value": 91, "unit": "%"}, "umc_activity": "N/A"},
    "power": {"socket_power": {"value": 410, "unit": "W"}, "throttle_status": "THROTTLED"},
    "clock": {"gfx_0": {"clk": {"value": 2100, "unit": "MHz"}}},
    "temperature": {"edge": {"value": "N/A"}, "hotspot": {"value": 71, "unit": "C"}, "mem": {"value": 0, "unit": "C"}},
    "pcie": {"width": 16, "replay_count": 4},
    "ecc": {"total_correctable_count": 2, "total_uncorrectable_count": 0},
    "mem_usage": {"total_vram": {"value": 1024, "unit": "MB"}, "used_vram": "512 MB"},
}
SIGNALS = {
    "util": 0.91,
    "power": 410,
    "sm_clock": 2100,
    "temperature": 71,
    "temperature_is_hot_spot": 1,
    "pcie_width": 16,
    "pcie_replays": 4,
    "ecc_correctable": 2,
    "ecc_uncorrectable": 0,
    "memory_total": 2**30,
    "memory_used": 2**29,
}


def gpus(text):
    return parse_amd_smi(text, "n", "saved")[0].gpus


@pytest.mark.parametrize("document", [[METRIC], {"gpu_data": [METRIC]}, METRIC, [METRIC | {"pcie": "N/A"}, METRIC]])
def test_every_shape_reads_the_same(document):
    assert gpus(f"WARNING: not in the render group\n{json.dumps(document, indent=4)}\n$ ") == [
        Gpu(index=0, signals=SIGNALS)
    ]


def test_blanks_are_unknown():
    assert gpus('[{"gpu": 1, "usage": "N/A", "pcie": {"width": 65535}, "ecc": []}]') == [Gpu(index=1)]


@pytest.mark.parametrize(("share", "flag"), [(2, 0), (80, 1)])
def test_throttling_is_told_by_its_share_of_the_time(share, flag):
    entry = {"gpu": 0, "throttle": {"hbm_thermal_violation_activity": {"value": share, "unit": "%"}}}
    assert gpus(json.dumps([entry]))[0].signals == {"throttle_thermal": flag}


@pytest.mark.parametrize("firmware", ["vbios", "ifwi"])
def test_static_and_list_give_the_identity(firmware):
    listed = [{"gpu": 0, "bdf": "0000:0C:00.0", "uuid": "afff74a1"}]
    static = {"gpu": 0, "asic": {"market_name": "MI300X", "asic_serial": "0xAB"}, firmware: {"version": "022.040"}}
    text = json.dumps(listed) + json.dumps({"gpu_data": [static | {"board": {"product_serial": "N/A"}}]})
    assert parse_amd_identities(text) == {0: Gpu("afff74a1", 0, "0000:0c:00", "MI300X", "0xAB", vbios="022.040")}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps([METRIC])[:-40], "cut off"),
        ("[]", "lists no GPU"),
        ("GPU: 0", "--json"),
        ('{"error": "driver not loaded"}', "driver not loaded"),
        ('[{"gpu": 0, "temperature": {"edge": "150 F"}}]', "GPU 0: '150 F' has a unit"),
    ],
)
def test_bad_input_names_its_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        gpus(text)


LIMITS = {"slowdown_edge_temperature": 100, "slowdown_hotspot_temperature": "110 °C", "slowdown_vram_temperature": 94}


@pytest.mark.parametrize(
    ("sensors", "limits", "expected"),
    [
        ({"edge": 70, "hotspot": 97}, LIMITS, 110),
        ({"edge": 70, "hotspot": "N/A"}, LIMITS, 100),
        ({"edge": 70, "hotspot": 0}, LIMITS, 100),
        ({"edge": 70, "hotspot": 97}, LIMITS | {"slowdown_hotspot_temperature": 0}, None),
        ({"edge": 70}, LIMITS | {"slowdown_edge_temperature": "N/A"}, None),
    ],
)
def test_the_limit_is_that_of_the_sensor_that_is_read(sensors, limits, expected):
    static, metric = json.dumps([{"gpu": 0, "limit": limits}]), json.dumps([{"gpu": 0, "temperature": sensors}])
    [gpu] = gpus(f"{static}\n{metric}")
    assert (gpu.signals.get("temperature_limit"), gpu.signals["memory_temperature_limit"]) == (expected, 94)
    assert parse_amd_smi(metric, "n", "live", static=static.replace("}]", '}, {"gpu": 1}]'))[0].gpus == [gpu]


@pytest.mark.parametrize("damage", [lambda text: text[:-20], lambda text: text.replace('"512 MB"', '"5 parsecs"')])
def test_damage_hides_no_fault_in_a_saved_file(damage):
    sick = {"gpu": 1, "ecc": {"total_uncorrectable_count": 3}}
    other_tool = '{"card0": {"GPU use (%)": "1"}}\n'
    [report], [problem] = parse_saved(other_tool + damage(json.dumps([sick, METRIC], indent=1)), "n", "saved")
    assert (report.gpus[1].signals, problem.file) == ({"ecc_uncorrectable": 3}, "saved")


def test_the_blocks_add_up_where_there_is_no_total():
    blocks = {
        "UMC": {"correctable_count": 4, "uncorrectable_count": 1},
        "GFX": {"uncorrectable_count": 2},
        "HDP": "N/A",
    }
    [report], _ = parse_saved(json.dumps([{"gpu": 0, "ecc_blocks": blocks}]), "n", "saved")
    assert report.gpus[0].signals == {"ecc_correctable": 4, "ecc_uncorrectable": 3}
