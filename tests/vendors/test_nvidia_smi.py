import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from healthguard.model.report import MigSlice, Process
from healthguard.vendors.nvidia.smi import parse_nvidia_smi, why_unreadable

XML = """<?xml version="1.0" ?>
<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">
<nvidia_smi_log>
<timestamp>Mon Mar  2 10:00:00 2026</timestamp>
<driver_version>570.1</driver_version><attached_gpus>1</attached_gpus>
<gpu id="00000000:3B:00.0">
<product_name>NVIDIA H200</product_name><serial>17</serial><uuid>GPU-a1</uuid><vbios_version>96.0</vbios_version>
<mig_mode><current_mig>Enabled</current_mig></mig_mode>
<mig_devices><mig_device><index>5</index><gpu_instance_id>2</gpu_instance_id>
<fb_memory_usage><total>8 MiB</total><used>1 MiB</used></fb_memory_usage></mig_device></mig_devices>
<gpu_recovery_action>Reset</gpu_recovery_action>
<pci><pci_gpu_link_info><link_widths><max_link_width>16x</max_link_width>
<current_link_width>8x</current_link_width></link_widths></pci_gpu_link_info></pci>
<clocks_event_reasons><clocks_event_reason_hw_thermal_slowdown>Active</clocks_event_reason_hw_thermal_slowdown>
</clocks_event_reasons>
<clocks_event_reasons_counters>
<clocks_event_reasons_counters_hw_power_brake>2500000 us</clocks_event_reasons_counters_hw_power_brake>
</clocks_event_reasons_counters>
<fb_memory_usage><used>2 MiB</used></fb_memory_usage>
<utilization><gpu_util>N/A</gpu_util></utilization>
<ecc_errors><volatile><sram_uncorrectable_parity>1</sram_uncorrectable_parity>
<sram_uncorrectable_secded>2</sram_uncorrectable_secded><dram_uncorrectable>4</dram_uncorrectable></volatile>
<aggregate><dram_uncorrectable>90</dram_uncorrectable><sram_threshold_exceeded>Yes</sram_threshold_exceeded></aggregate>
</ecc_errors>
<retired_pages><pending_retirement>Yes</pending_retirement></retired_pages>
<temperature><gpu_temp>61 C</gpu_temp><gpu_temp_tlimit>25 C</gpu_temp_tlimit></temperature>
<fabric><state>Completed</state><status>Success</status></fabric>
<processes><process_info><pid>7</pid><type>C</type><process_name>GPU is lost & <b></process_name>
<used_memory>1 MiB</used_memory></process_info></processes>
</gpu>
</nvidia_smi_log>
"""
TEXT = """
==============NVSMI LOG==============

Timestamp             : Mon Mar  2 10:00:00 2026
Driver Version        : 570.1
Attached GPUs         : 1
GPU 00000000:3B:00.0
    Product Name      : NVIDIA H200
    MIG Mode
        Current       : Enabled
    MIG Device
        Index         : 5
        GPU Instance ID : 2
        FB Memory Usage
            Total     : 8 MiB
            Used      : 1 MiB
    Serial Number     : 17
    GPU UUID          : GPU-a1
    VBIOS Version     : 96.0
    GPU Recovery Action : Reset
    PCI
        GPU Link Info
            Link Width
                Max   : 16x
                Current : 8x
    Clocks Event Reasons
        HW Slowdown   : N/A
            HW Thermal Slowdown : Active
    Clocks Event Reasons Counters
        HW Power Braking : 2500000 us
    FB Memory Usage
        Used          : 2 MiB
    Utilization
        GPU           : N/A
    ECC Errors
        Volatile
            SRAM Uncorrectable Parity : 1
            SRAM Uncorrectable SEC-DED : 2
            DRAM Uncorrectable : 4
        Aggregate
            DRAM Uncorrectable : 90
            SRAM Threshold Exceeded : Yes
    Retired Pages
        Pending Page Blacklist : Yes
    Temperature
        GPU Current Temp : 61 C
        GPU T.Limit Temp : 25 C
    Fabric
        State         : Completed
        Status        : Success
    Processes
        Process ID    : 7
            Type      : C
            Name      : GPU is lost & <b>
            Used GPU Memory : 1 MiB
"""
COLUMNS = {
    "index": "0",
    "driver_version": "570.1",
    "name": "NVIDIA H200",
    "serial": "17",
    "uuid": "GPU-a1",
    "vbios_version": "96.0",
    "pci.bus_id": "00000000:3B:00.0",
    "gpu_recovery_action": "Reset",
    "pcie.link.width.max": "16",
    "pcie.link.width.current": "8",
    "clocks_event_reasons.hw_thermal_slowdown": "Active",
    "clocks_event_reasons_counters.hw_power_brake_slowdown [us]": "2500000 us",
    "memory.used [MiB]": "2 MiB",
    "utilization.gpu [%]": "[N/A]",
    "ecc.errors.uncorrected.volatile.total": "7",
    "ecc.errors.uncorrected.aggregate.total": "90",
    "ecc.errors.uncorrected.aggregate.sram.thresholdExceeded": "Yes",
    "retired_pages.pending": "Yes",
    "temperature.gpu": "61",
    "temperature.gpu.tlimit": "25",
    "fabric.state": "Completed",
    "fabric.status": "Success",
}
CSV = f"{', '.join(COLUMNS)}\n{', '.join(COLUMNS.values())}\n"
SIGNALS = {
    "reset_required": 1,
    "reboot_required": 0,
    "pcie_width": 8,
    "pcie_width_max": 16,
    "throttle_thermal": 1,
    "throttle_power_brake_seconds": 2.5,
    "memory_used": 2 * 2**20,
    "ecc_uncorrectable": 7,
    "sram_threshold_exceeded": 1,
    "remap_pending": 1,
    "temperature": 61,
    "temperature_limit": 88,
    "memory_is_numa": 0,
    "fabric_waiting": 0,
    "fabric_unhealthy": 0,
    "lost": 0,
}
FLAT = "\n".join(" ".join(line.split()) for line in TEXT.split("\n"))
LAYOUTS = pytest.mark.parametrize("text", [XML, TEXT, FLAT, CSV], ids=["xml", "text", "flat", "csv"])
NO_HANDLE = "Unable to determine the device handle for "


def read(text):
    """The GPUs, and the problems as one text."""
    reports, problems = parse_nvidia_smi(text, "n", "saved") or ([], [why_unreadable(text, "saved")])
    return [gpu for report in reports for gpu in report.gpus], "\n".join(map(str, problems))


def gpus(text):
    found, problems = read(text)
    assert not problems
    return found


@LAYOUTS
@pytest.mark.parametrize("spelling", ["event", "throttle"])
def test_every_layout_gives_the_same_gpu(text, spelling):
    text = text.replace("_event_", f"_{spelling}_").replace(" Event ", f" {spelling.title()} ")
    [report] = parse_nvidia_smi(f"$ nvidia-smi\n{text}", "n", "saved").reports
    [gpu] = report.gpus
    assert report.versions == {"driver": "570.1"}
    assert (gpu.uuid, gpu.index, gpu.pci, gpu.model) == ("GPU-a1", 0, "0000:3b:00", "NVIDIA H200")
    assert (gpu.serial, gpu.vbios) == ("17", "96.0")
    assert {name: value for name, value in gpu.signals.items() if name != "processes"} == SIGNALS


@pytest.mark.parametrize("text", [XML, TEXT, FLAT], ids=["xml", "text", "flat"])
def test_slices_and_processes(text):
    [gpu] = gpus(text)
    assert gpu.mig == [MigSlice(2, memory_used=2**20, memory_total=8 * 2**20)]
    assert gpu.processes == [Process(7, "GPU is lost & <b>", 2**20)]
    assert gpu.signals["processes"] == 1


@LAYOUTS
def test_the_last_snapshot_stands(text):
    assert [gpu.signals["temperature"] for gpu in gpus(text + text.replace("61", "62"))] == [62]


@LAYOUTS
def test_a_file_that_is_cut_off_says_so(text):
    assert "cut off" in read(text[: text.rindex("Completed") - 8])[1]


@LAYOUTS
def test_a_failed_registration_with_the_fabric(text):
    assert gpus(text.replace("Success", "Insufficient Resources"))[0].signals["fabric_unhealthy"] == 1
    waiting = text.replace("Success", "Insufficient Resources").replace("Completed", "In Progress")
    assert "fabric_unhealthy" not in gpus(waiting)[0].signals


@LAYOUTS
def test_a_gpu_without_a_handle_is_listed_with_the_others(text):
    found = gpus(f"{NO_HANDLE}GPU1: 0000:5D:00.0: Unknown Error\n{text}")
    assert [(gpu.pci, gpu.signals["lost"]) for gpu in found] == [("0000:3b:00", 0), ("0000:5d:00", 1)]


@pytest.mark.parametrize(
    "rest",
    ["GPU 0000:5D:00.0: GPU is lost.  Reboot the system", "GPU0000:5D:00.0: Unknown Error", "GPU3: Unknown Error"],
)
def test_that_message_alone_is_a_lost_gpu(rest):
    assert [gpu.signals for gpu in gpus(NO_HANDLE + rest)] == [{"lost": 1}]


def test_errors_in_cells():
    text = "index, temperature.gpu\n0, [GPU requires reset]\n1, [Unknown Error]\n2, [GPU is lost]\n3, [N/A]\n"
    found, problem = read(text)
    assert [gpu.signals for gpu in found] == [{"reset_required": 1}, {}, {"lost": 1}, {}]
    assert problem == "saved:3: a GPU answers `Unknown Error`, so its state is unknown"
    assert gpus("temperature.gpu, power.draw [W]\n40, [Unknown Error]\n")[0].signals == {"temperature": 40}


def test_csv_without_units_or_identity():
    found = gpus("utilization.gpu [%], clocks_throttle_reasons.active\n1, 0x0000000000000088\n1, 0x0000000000000004\n")
    assert [(gpu.index, gpu.signals["util"], gpu.signals["throttle_power_brake"]) for gpu in found] == [
        (0, 0.01, 1),
        (1, 0.01, 0),
    ]


def test_one_gpu_of_many_has_no_made_up_index():
    assert gpus(XML.replace("<attached_gpus>1", "<attached_gpus>8"))[0].index is None


@pytest.mark.parametrize("entity", ['"expanded"', 'SYSTEM "secret.txt"'])
def test_entities_are_not_expanded(entity):
    text = XML.replace('SYSTEM "nvsmi_device_v12.dtd"', f"[<!ENTITY e {entity}>]").replace("NVIDIA H200", "&e;")
    assert gpus(text)[0].model == "&e;"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("No devices were found\n", "nvidia-smi failed.*No devices were found"),
        ("Failed to initialize NVML: Driver/library version mismatch\n", "nvidia-smi failed.*mismatch"),
        (NO_HANDLE + "GPU0: Insufficient Permissions", "nvidia-smi failed.*Permissions"),
        (CSV.partition("\n")[2], "no header"),
        ("0, 45, 100\n1, 44, 98\n", "no header"),
        ('index, memory.used [MiB]\n0, "1,234"\n', "saved:2: '1,234 MiB' is not a plain number"),
    ],
)
def test_what_cannot_be_judged_names_its_cause(text, cause):
    assert re.search(cause, read(text)[1])


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sampled_from([XML, TEXT, FLAT, CSV]), st.integers(0, 2000), st.integers(0, 200), st.text(max_size=8))
def test_damage_gives_a_report_or_a_message(text, start, length, put):
    parsed = parse_nvidia_smi(text[:start] + put + text[start + length :], "n", "saved")
    assert parsed is None or parsed.reports or parsed.problems


@LAYOUTS
def test_one_nodes_output_does_not_hide_anothers(text):
    one, other = (text.replace("GPU-a1", f"GPU-{digit * 8}-0000-0000-0000-{digit * 12}") for digit in "12")
    assert "several nodes" in read(one + other)[1]


def test_only_a_reboot_as_the_recovery_action_sets_reboot_required():
    actions = ["None", "Reset", "Reboot", "System Reboot", "Drain P2P", "Drain and Reset", "[N/A]"]
    text = "index, gpu_recovery_action\n" + "".join(f"{index}, {action}\n" for index, action in enumerate(actions))
    assert [gpu.signals.get("reboot_required") for gpu in gpus(text)] == [0, 0, 1, 1, 0, 0, None]
    assert [gpu.signals.get("reset_required") for gpu in gpus(text)] == [0, 1, 1, 1, 0, 1, None]


@pytest.mark.parametrize("row", ["{0}, 50", "Unable to determine the device handle for GPU{0}: Unknown Error"])
def test_more_gpus_than_a_node_may_have_are_refused(row):
    def listing(count):
        return "index, temperature.gpu\n" + "".join(row.format(index) + "\n" for index in range(count))

    assert len(gpus(listing(256))) == 256
    found, problem = read(listing(257))
    assert not found
    assert "more than 256 GPUs" in problem
