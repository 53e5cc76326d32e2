"""nvidia-smi's output from different drivers, and as people paste it: cut short, damaged, or among other text."""

import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from healthguard.vendors.nvidia.smi import parse_nvidia_smi
from tests.vendors.test_nvidia_smi import CSV, FLAT, NO_HANDLE, SIGNALS, TEXT, XML, gpus, read

H100 = "NVIDIA H100 80GB HBM3"
ECC = "ECC Errors\n    Volatile\n        DRAM Uncorrectable : {}\n    Aggregate\n        DRAM Uncorrectable : 50"
ROWS = "Remapped Rows\n    Pending : No\n    Remapping Failure Occurred : {}"
FABRIC = "Fabric\n    State : {}\n    Status : {}"
HEALTH = FABRIC.format("Completed", "Success") + "\n    Health\n        {}"


def query(*bodies, attached=None, first=0, model=None, flat=False):
    """The output of `-q` with a model, and of `-q -d` without."""
    text = f"\n=====NVSMI LOG=====\n\nTimestamp : Mon\nAttached GPUs : {attached or len(bodies)}\n"
    for index, body in enumerate(bodies, first):
        lines = f"Product Name : {model}\n{body}\nProcesses : None" if model else body
        text += f"GPU 00000000:1{index}:00.0\n{textwrap.indent(lines, '    ')}\n\n"
    return "\n".join(line.strip() for line in text.split("\n")) if flat else text


def xml(*bodies):
    listed = "".join(f'<gpu id="00000000:1{index}:00.0">\n{body}\n</gpu>\n' for index, body in enumerate(bodies))
    return f"<nvidia_smi_log>\n<attached_gpus>{len(bodies)}</attached_gpus>\n{listed}</nvidia_smi_log>\n"


def column(found, name):
    return [gpu.signals.get(name) for gpu in found]


OLD_LIMITS = "GPU Shutdown Temp : 92 C\n    GPU Slowdown Temp : 89 C\n    Memory Max Operating Temp : 95 C"
MARGINS = "GPU T.Limit Temp : 50 C\n    GPU Slowdown T.Limit Temp : -5 C\n    Memory Max Operating T.Limit Temp : 0 C"
SPECIFIED = "GPU Current T.Limit Temp : 50 C\n    GPU Slowdown T.Limit Temp Specification: -4 C"
POWER = "GPU Power Readings\n    GPU Ceiling Power Limit\n        Current Power Limit : 650.00 W\n"
POWER += "Module Power Readings\n    Current Power Limit : 2500.00 W"
OLD_ECC = "ECC Errors\n" + "".join(
    f"    {when}\n        Single Bit\n            Total : {single}\n        Double Bit\n            Total : {double}\n"
    for when, single, double in (("Volatile", 3, 0), ("Aggregate", 30, 9))
)
LINK = "PCI\n    GPU Link Info\n        PCIe Generation\n            Max : 5\n            Current : 1\n"
LINK += "        Link Width\n            Max : 16x\n            Current : 8x\n    Replays Since Reset : 4"


@pytest.mark.parametrize("flat", [False, True], ids=["indented", "flat"])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"Temperature\n    {OLD_LIMITS}", {"temperature_limit": 89, "memory_temperature_limit": 95}),
        (f"Temperature\n    GPU Current Temp : 37 C\n    {MARGINS}", {"temperature": 37, "temperature_limit": 92}),
        (
            f"Temperature\n    GPU Current Temp : 37.2 C\n    {SPECIFIED}",
            {"temperature": 37.2, "temperature_limit": 91},
        ),
        ("Temperature\n    GPU Slowdown Temp : -2 C\n    Memory Max Operating Temp : 0 C", {}),
        (POWER, {"power_limit": 650}),
        (OLD_ECC.rstrip(), {"ecc_correctable": 3, "ecc_uncorrectable": 0}),
        (LINK, {"pcie_width": 8, "pcie_width_max": 16, "pcie_replays": 4}),
        (ECC.format(0) + "\n    TPC Repair Pending : Yes", {"ecc_uncorrectable": 0, "repair_pending": 1}),
        ("ECC Errors\n    Channel Repair Pending : Yes\n    TPC Repair Pending : No", {"repair_pending": 1}),
        ("ECC Errors\n    Unrepairable Memory : Yes", {"memory_unrepairable": 1}),
        (
            "Addressing Mode : ATS\nFB Memory Usage\n    Used : 0 MiB\nBAR1 Memory Usage\n    Used : 9 MiB",
            {"memory_used": 0, "memory_is_numa": 1},
        ),
        (FABRIC.format("Not Started", "N/A"), {"fabric_waiting": 1}),
        (FABRIC.format("N/A", "Success") + "\n    Health\n        Summary : Unhealthy", {}),
        (FABRIC.format("Completed", "Not Supported"), {"fabric_waiting": 0}),
        *(
            (HEALTH.format(line), {"fabric_waiting": 0, "fabric_unhealthy": unhealthy, "fabric_degraded": degraded})
            for line, unhealthy, degraded in (
                ("Bandwidth : Full", 0, 0),
                ("Bandwidth : Degraded", 0, 1),
                ("Summary : Limited Capacity", 0, 1),
                ("Summary : Unhealthy", 1, 0),
                ("Route Unhealthy : True", 1, 0),
                ("Incorrect Configuration : None", 0, 0),
                ("Incorrect Configuration : No Partition", 1, 0),
            )
        ),
    ],
)
def test_fields_of_many_drivers(body, expected, flat):
    [gpu] = gpus(query(body, model=H100, flat=flat))
    assert {name: value for name, value in gpu.signals.items() if name not in ("lost", "processes")} == expected


@pytest.mark.parametrize("model", ["NVIDIA A100-SXM4-40GB", "NVIDIA H100 PCIe"])
def test_a_gpu_without_a_fabric_does_not_wait_for_one(model):
    assert column(gpus(query(FABRIC.format("In Progress", "N/A"), model=model)), "fabric_waiting") == [None]


def test_a_superchip_is_known_by_its_name():
    assert column(gpus("name, memory.used [MiB]\nNVIDIA GH200 480GB, 9\nNVIDIA H200, 9\n"), "memory_is_numa") == [1, 0]


def test_the_notice_after_the_version_is_no_part_of_it():
    text = TEXT.replace(": 570.1", ": 610.1 [Deprecated; use KMD Version instead]")
    assert parse_nvidia_smi(text, "n", "saved").reports[0].versions == {"driver": "610.1"}


@pytest.mark.parametrize(
    "name", ["", "\x01\x1b", "a\ufffe\udcff", "two\nlines", "<gpu>", "</nvidia_smi_log>", "<!--", "a &amp b"]
)
def test_no_process_name_harms_the_xml(name):
    process = f"<process_info><pid>7</pid><process_name>{name}</process_name><used_memory>1 MiB</used_memory>"
    body = f"<processes>{process}</process_info></processes>"
    assert [[one.memory_used for one in gpu.processes] for gpu in gpus(xml(body, body))] == [[2**20]] * 2


def test_damaged_xml_about_one_gpu_leaves_the_others():
    hot = "<temperature><gpu_temp>99 C</gpu_temp></temperature>"
    found, problem = read(xml(f"<pci><pci_bus>10</pci>{hot}", hot))
    assert column(found, "temperature") == [99, 99]
    assert problem == "saved:4: the XML is damaged: </pci> does not match the open tag"


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.sampled_from([XML, TEXT, FLAT]), st.floats(0, 1))
def test_output_cut_anywhere_gives_no_value_that_is_too_high_or_new(text, share):
    start = text.index("3B:00.0") + 10
    text = text[: start + int(share * (text.index("rocesses") - start))]
    found, problem = read(text)
    assert "cut off" in problem or "shortened" in parse_nvidia_smi(text, "n", "saved").reports[0].notes["caveat"]
    # Of a sum, some terms may be missing.
    signals = {name: value for name, value in found[0].signals.items() if name != "ecc_uncorrectable"}
    assert signals.items() <= SIGNALS.items()


def test_a_gpu_that_is_cut_off_hides_no_fault_before_it():
    text = query(ECC.format(2), ECC.format(0), model=H100)
    found, problem = read(text[: text.rindex("Volatile")])
    assert (column(found, "ecc_uncorrectable"), "cut off" in problem) == ([2, None], True)


def test_a_loop_that_was_stopped_keeps_its_last_whole_snapshot():
    text = query(ECC.format(0), ECC.format(2), model=H100)
    found, problem = read(text + text[: text.index("Volatile")])
    assert (column(found, "ecc_uncorrectable"), "cut off" in problem) == ([0, 2], True)


def test_a_bad_number_or_row_hides_nothing_else():
    found, problems = read('index, memory.used [MiB], temperature.gpu\n0, "1,234", 99\n1, 5\n2, 5, 98\n')
    assert column(found, "temperature") == [99, 98]
    assert [problem[:8] for problem in problems.split("\n")] == ["saved:2:", "saved:3:"]


def test_different_queries_add_up():
    text = query(ECC.format(0), ECC.format(2)) + query(ROWS.format("Yes"), ROWS.format("No"))
    text += "$ nvidia-smi --query-gpu=index,temperature.gpu\nindex, temperature.gpu\n0, 50\n1, 51\n"
    text += "pci.bus_id, power.draw [W]\n00000000:11:00.0, 70 W\n"
    text += "gpu_bus_id, pid\n00000000:77:00.0, 4242\n"
    text += "=====NVSMI LOG=====\nTimestamp : Mon\nHIC Info : N/A\nAttached Units : 0\n"
    found = gpus(text)
    names = ("ecc_uncorrectable", "remap_failed", "temperature", "power")
    assert [column(found, name) for name in names] == [[0, 2], [1, 0], [50, 51], [None, 70]]


def test_one_run_for_each_gpu():
    text = "".join(query(ECC.format(count), attached=2, first=index) for index, count in enumerate((3, 0)))
    assert column(gpus(text), "ecc_uncorrectable") == [3, 0]


def test_the_same_query_after_a_reset_replaces_the_first():
    before = query("Remapped Rows : GPU requires reset", model=H100)
    assert column(gpus(before), "reset_required") == [1]
    assert column(gpus(before + query(ROWS.format("No"), model=H100)), "reset_required") == [None]


@pytest.mark.parametrize("text", [XML, TEXT, FLAT, CSV], ids=["xml", "text", "flat", "csv"])
def test_other_text_around_the_output_changes_nothing(text):
    other = "WARNING: infoROM is corrupted at gpu 0000:3B:00.0\nThanks, and see you\n[ 5.1] eth0: link up, 10 Gb/s\n"
    assert gpus(other * 30 + text + other) == gpus(text)


def test_a_line_between_rows_drops_none():
    text = "index, temperature.gpu\n0, 50\nWARNING: a message\n1, 51\nThe end\nThanks, all\n"
    assert column(gpus(text), "temperature") == [50, 51]


def test_sections_without_their_gpus_are_read_as_a_part():
    states = (("Completed", "Success"), ("In Progress", "N/A"))
    found = gpus("--\n".join(textwrap.indent(FABRIC.format(*state), "    ") + "\n" for state in states))
    assert column(found, "fabric_waiting") == [0, 1]
    assert column(read(ECC.format(1) + "\n" + ROWS.format("Yes"))[0], "remap_failed") == [1]


@pytest.mark.parametrize("text", ["Temperature\n    Inlet : 21 C\n", "GPU 0000:3b:00.0\n", "Fabric\n", "<gpu>1</gpu>"])
def test_a_text_that_only_has_a_word_in_common_is_not_read(text):
    assert parse_nvidia_smi(text, "n", "saved") is None


def test_retired_pages_are_counted_from_their_list():
    pages = [("a", "0x10"), ("a", "0x20"), ("a", "[N/A]"), ("b", "[N/A]"), ("b", "[N/A]")]
    rows = "".join(f"GPU-{gpu}, {page}, Single Bit ECC\n" for gpu, page in pages)
    found = gpus(f"gpu_uuid, retired_pages.address, retired_pages.cause\n{rows}")
    assert column(found, "retired_pages") == [2, None]


def test_a_gpu_without_a_handle_is_never_passed_over():
    found, problem = read(f"{NO_HANDLE}GPU1: 0000:5D:00.0: Not Found\n{TEXT}")
    assert (len(found), problem.startswith("saved:1: nvidia-smi failed")) == (1, True)
    unpowered = "GPU 0000:5D:00.0: Unable to communicate with GPU because it is insufficiently powered."
    assert column(gpus(NO_HANDLE + unpowered), "lost") == [1]


def test_a_driver_that_died_after_the_last_snapshot_is_a_problem():
    failure = "Failed to initialize NVML: Driver/library version mismatch\n"
    assert "mismatch" in read(TEXT + failure)[1]
    assert gpus(failure + TEXT)


def test_a_pasted_command_names_the_columns_of_rows_without_a_header():
    command = "me@n:~$ nvidia-smi --query-gpu=index,temperature.gpu,memory.used --format=csv,noheader\n"
    found = gpus(f"{command}0, 50, 1 MiB\n1, [GPU requires reset], 2\n")
    assert (column(found, "memory_used"), column(found, "reset_required")) == ([2**20, 2**21], [None, 1])
    assert parse_nvidia_smi(f"{command}It printed nothing\n1, 2, 3\n", "n", "saved") is None


def test_lines_picked_by_grep():
    text = "".join(
        f"GPU 00000000:XX:00.0\n        Remapping Failure Occurred : {failed}\n        Pending : Disabled\n"
        for failed in ("Yes", "No")
    )
    assert [gpu.signals for gpu in gpus(text)] == [{"remap_failed": 1, "lost": 0}, {"remap_failed": 0, "lost": 0}]


def test_a_paste_that_lacks_its_start_keeps_the_fault_there():
    text = query(ROWS.format("Yes"), ROWS.format("No"), model=H100)
    assert column(gpus(text[text.index("    Remapped") :]), "remap_failed") == [1, 0]


@pytest.mark.parametrize("text", [TEXT, FLAT], ids=["text", "flat"])
def test_newer_drivers_call_the_memory_of_a_slice_shared(text):
    assert gpus(text.replace("FB Memory Usage", "Shared FB Memory Usage", 1)) == gpus(text)


CELLS = {
    "utilization.gpu [%]": ["100 %", "0 %", "[N/A]"],
    "name": ["NVIDIA H200", "Tesla T4", "a <b> GPU"],
    "clocks_event_reasons.hw_slowdown": ["Active", "Not Active", "[GPU requires reset]"],
    "power.draw [W]": ["70.5 W", "N/A", "312"],
    "fabric.state": ["Completed", "In Progress", "[N/A]"],
}


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.data(), st.booleans())
def test_no_row_is_taken_for_other_text(data, has_header):
    names = data.draw(st.lists(st.sampled_from(list(CELLS)), min_size=1, unique=True).filter(["name"].__ne__))
    rows = [", ".join(data.draw(st.sampled_from(CELLS[name])) for name in names) for _ in range(3)]
    command = f"$ nvidia-smi --query-gpu={','.join(name.split()[0] for name in names)} --format=csv,noheader"
    assert len(gpus("\n".join([", ".join(names) if has_header else command, *rows, "me@n:~$ "]))) == 3


@pytest.mark.parametrize("text", [TEXT, query(ECC.format(1))], ids=["full", "-d"])
def test_the_fields_of_another_tool_are_not_the_gpus(text):
    assert gpus(f"{text}System Information\n\tProduct Name: A server\n\tSerial Number: 5\n") == gpus(text)


def test_a_section_pasted_after_a_query_is_not_the_last_gpus():
    text = query(ECC.format(0), ECC.format(0)) + "$ nvidia-smi -q -i 0 | grep -A2 Remapped\n" + ROWS.format("Yes")
    assert column(gpus(text), "remap_failed") == [1, None]


def test_fields_above_the_first_section_are_not_skipped_in_silence():
    assert "start of `nvidia-smi -q` is cut off" in read(f"GPU Recovery Action : Reset\n{ROWS.format('No')}")[1]


def test_a_kernel_line_with_as_many_commas_is_no_row():
    assert column(gpus("index, temperature.gpu\n0, 40\n<4>usb 1-1: idVendor=1, 2\n"), "temperature") == [40]


def test_fewer_processes_on_the_last_gpu_are_no_cut():
    process = "\n    Process ID : 7\n        Type : C"
    assert column(gpus(query("Processes" + process * 2, "Processes" + process)), "processes") == [2, 1]


def test_a_report_that_was_shortened_to_a_few_fields_is_not_cut_off():
    text = query(f"Product Name : {H100}\nTemperature\n    GPU Current Temp : 41 C")
    assert column(gpus(text), "temperature") == [41]
    for cut in (
        text.rstrip(),
        text.replace("GPUs : 1", "GPUs : 2"),
        text.replace(H100, f"{H100}\n    Product Brand : X"),
    ):
        assert "cut off" in read(cut)[1]


def test_a_loop_without_an_index_is_judged_by_its_last_whole_round():
    def loop(*sizes):
        rows = (
            f"2026/02/03 04:05:0{at}.0{gpu}0, 4{at + gpu}\n" for at, size in enumerate(sizes) for gpu in range(size)
        )
        return "timestamp, temperature.gpu\n" + "".join(rows)

    assert column(gpus(loop(2, 2, 2, 1)), "temperature") == [42, 43]
    assert "query `index`" in read(loop(2, 2, 1, 1))[1]


def test_a_sorted_csv_has_its_header_last():
    assert column(gpus("0, 40\n1, 55\nindex, temperature.gpu\n"), "temperature") == [40, 55]


def test_a_later_snapshot_without_uuids_hides_no_fault():
    sick, sound = (f"== node\nindex, ecc.errors.uncorrected.volatile.total\n0, {count}\n" for count in (2, 0))
    assert read(sick + sound + sound)[1].startswith("saved:3: a GPU has ecc_uncorrectable here")
    assert column(gpus(sound + sick), "ecc_uncorrectable") == [2]
