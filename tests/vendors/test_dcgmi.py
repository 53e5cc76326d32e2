import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from healthguard.vendors.nvidia.dcgmi import judge_diagnostic, parse_diagnostic


def document(root, *tests):
    return json.dumps({root: {"test_categories": [{"category": "Hardware", "tests": tests}]}}, indent=1)


def version_2(status):
    results = [{"gpu_ids": "0", "status": "Skip"}, {"gpu_ids": "1", "status": status, "warnings": "DBE found"}]
    return document("DCGM GPU Diagnostic", {"name": "memory", "results": results})


def version_3(status):
    results = [{"gpu_id": "1", "status": status.upper(), "warnings": [{"error_id": 4, "warning": "DBE found"}]}]
    return document("DCGM GPU Diagnostic", {"name": "memory", "results": results})


def version_4(status):
    summary = {"status": status, "warnings": [{"warning": "DBE found"}]}
    results = [summary | {"entity_group": "GPU", "entity_id": 1}]
    return document("DCGM Diagnostic", {"name": "memory", "results": results, "test_summary": summary})


@pytest.mark.parametrize("shape", [version_2, version_3, version_4])
def test_each_status_in_each_version(shape):
    assert judge_diagnostic(shape("Fail")) == (False, "memory failed on GPU 1: DBE found")
    assert judge_diagnostic(f"Starting {{1}}\n{shape('Pass')}\nDone") == (True, "1 test passed")
    assert judge_diagnostic(shape("Warn")) == (True, "1 test passed; memory warned on GPU 1: DBE found")
    assert judge_diagnostic(shape("Skip")) == (False, "DCGM ran no test")
    assert "unknown status 'new'" in judge_diagnostic(shape("New")).note
    assert not judge_diagnostic(shape("Pass")[:-5]).ok


def test_a_skip_beside_a_pass_passes_and_a_failed_summary_does_not():
    passed = {"name": "software", "results": [{"entity_id": 0, "status": "Pass"}]}
    skipped = {"name": "pcie", "results": [{"entity_id": 0, "status": "Skip"}]}
    assert judge_diagnostic(document("DCGM Diagnostic", passed, skipped)) == (True, "1 test passed, 1 skipped")
    passed["test_summary"] = {"status": "Fail", "warnings": [{"warning": "no CUDA"}]}
    assert judge_diagnostic(document("DCGM Diagnostic", passed)) == (False, "software failed: no CUDA")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is empty"),
        ("Error: unable to connect", "unable to connect"),
        ("{}", "ran no test"),
        ('{"DCGM Diagnostic": {"runtime_error": "already running"}}', "DCGM says: already running"),
        ("[" * 10**5, "not that of"),
    ],
    ids=range(5),
)
def test_no_result_is_a_failure(text, cause):
    verdict = judge_diagnostic(text)
    assert (verdict.ok, cause in verdict.note) == (False, True)


KEYS = st.sampled_from(["DCGM Diagnostic", "test_categories", "tests", "results", "test_summary", "iterations"])
ANY = st.recursive(st.none() | st.integers() | KEYS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(ANY)
def test_nothing_passes_without_a_status(value):
    assert not judge_diagnostic(json.dumps({"DCGM Diagnostic": {"test_categories": [{"tests": [value]}]}})).ok


def saved(text):
    """The raised signals by GPU, the notes, and the problems."""
    reports, problems = parse_diagnostic(text, "n", "saved")
    raised = {gpu.index: name for one in reports for gpu in one.gpus for name, value in gpu.signals.items() if value}
    return raised, reports[0].notes if reports else {}, [problem.cause for problem in problems]


@pytest.mark.parametrize("shape", [version_2, version_3, version_4])
def test_a_saved_result_names_the_gpu_and_the_test(shape):
    for status, signal in (("Fail", "diagnostic_failed"), ("Warn", "vendor_warning")):
        note = f"memory {status.lower()}ed on GPU 1: DBE found"
        assert saved(f"$ dcgmi diag -j\n{shape(status)}\n$ ") == ({1: signal}, {signal: note}, [])
    assert saved(shape("Pass")) == ({}, {}, [])
    assert saved(shape("Skip")) == ({}, {}, ["DCGM ran no test"])
    assert "unknown status" in saved(shape("New"))[2][0]
    assert saved(f"{shape('Fail')}\n{shape('Pass')}")[0] == {1: "diagnostic_failed"}


def deployment(*tests):
    return document("DCGM GPU Diagnostic", *tests).replace("Hardware", "Deployment")


def failure(name, warnings, **more):
    return {"name": name, "results": [{"status": "Fail", "warnings": warnings, **more}]}


@pytest.mark.parametrize(
    "test",
    [
        failure("Persistence Mode", "It is off for GPU 0"),
        failure("Permissions and OS Blocks", [], gpu_ids="0,1"),
        failure("software", [{"error_id": 29, "warning": "It is off"}], entity_id=0),
        failure("Diagnostic", [{"error_id": 51, "warning": "cuMemAlloc: 'out of memory'"}], gpu_id="0"),
        failure("PCIe", "'CUDA-capable device(s) is/are busy or unavailable'", gpu_id="0"),
    ],
)
def test_a_failure_of_the_setup_blames_no_gpu_and_is_no_pass(test):
    raised, _, [cause] = saved(deployment(test))
    assert (raised, f"no GPU is blamed: {test['name']} failed" in cause) == ({}, True)


def test_a_pass_of_level_1_names_no_gpu_and_is_still_a_result():
    text = deployment({"name": "Inforom", "results": [{"status": "Pass"}]})
    [report], problems = parse_diagnostic(text, "n", "saved")
    assert (report.signals, "only its deployment" in report.notes["caveat"], problems) == (
        {"driver_failed": 0},
        True,
        [],
    )


def test_a_failure_of_the_setup_hides_no_fault_in_the_same_test():
    warnings = [{"error_id": 29, "warning": "It is off"}, {"error_id": 80, "warning": "remapping failed"}]
    raised, notes, _ = saved(deployment(failure("software", warnings, entity_id=3)))
    assert (raised, list(notes.values())) == ({3: "diagnostic_failed"}, ["software failed on GPU 3: remapping failed"])


@pytest.mark.parametrize("ids", [{}, {"gpu_ids": "0,1,2,5"}, {"gpu_id": 5}, {"gpu_id": -1}])
def test_one_result_for_all_gpus_blames_those_that_its_messages_name(ids):
    warnings = [{"warnings": f"GPU {index} could not remap a row"} for index in (2, 5)]
    assert list(saved(deployment(failure("Page Retirement/Row Remap", warnings, **ids)))[0]) == [2, 5]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (deployment(failure("cpu_eud", "bad core", entity_group="CPU", entity_id=0)), "cpu_eud failed on CPU 0"),
        ('{"DCGM Diagnostic": {"runtime_error": "already running"}}', "DCGM says: already running"),
        ('{"DCGM Diagnostic": []}', "layout"),
        ("| Diagnostic                | Result      |\n", "cut off"),
    ],
)
def test_what_says_nothing_of_a_gpu_is_a_problem(text, cause):
    raised, _, [found] = saved(text)
    assert (raised, cause in found) == ({}, True)


def test_every_failed_gpu_fits_in_the_note():
    tests = [failure("memory", "long " * 70, gpu_id=index) for index in range(8)]
    assert saved(document("DCGM Diagnostic", *tests))[1]["diagnostic_failed"].count("memory failed on GPU") == 8


LONG = document("DCGM Diagnostic", failure("memory", "DBE", gpu_id=1), failure("pcie", "out of memory", gpu_id=12))


@settings(derandomize=True, max_examples=80, deadline=None)
@given(st.integers(LONG.index('"pcie"'), len(LONG) - 1))
def test_json_that_is_cut_short_keeps_its_faults_and_adds_none(end):
    raised, _, causes = saved(LONG[:end] + "\n```\n")
    assert (raised, bool(causes)) == ({1: "diagnostic_failed"}, True)


def table(*rows):
    rule = f"+{'-' * 27}+{'-' * 48}+\n"
    text = f"{rule}| {'Diagnostic':26}| {'Result':47}|\n{rule.replace('-', '=')}"
    for label, value in (row.split("=") for row in ("GPU Device IDs Detected=2330,2330,2330", *rows)):
        text += "".join(f"| {'' if at else label:26}| {value[at : at + 45]:47}|\n" for at in range(0, len(value), 45))
    return text + rule


MISMATCH = "GPU 2 wrote one pattern to its memory, and another pattern was read back from the same address"


@pytest.mark.parametrize(
    "rows",
    [
        ["memory=Pass - GPUs: 0, 1", "=Fail - GPU: 2", f"Warning={MISMATCH}", "PCIe=Pass - All"],
        ["memory=Fail - All", f"Warning={MISMATCH}"],
        ["memory=Fail", f"Error={MISMATCH}", "Info=GPU 1 is idle"],
        ["memory=Fail", "=GPU1: Pass", "=GPU2: Fail", f"Warning: GPU2={MISMATCH}", "=GPU3: Skip"],
    ],
)
def test_the_table_names_the_gpu_and_the_test(rows):
    note = f"memory failed on GPU 2: {MISMATCH}"
    assert saved(table(*rows)) == ({2: "diagnostic_failed"}, {"diagnostic_failed": note}, [])


def test_a_table_passes_only_if_it_is_whole_and_a_test_ran():
    passed = table("memory=Pass - All", "PCIe=Skip - All")
    assert saved(passed) == ({}, {}, [])
    assert saved(passed[:-90])[2] == ["dcgmi's table is cut off"]
    assert saved(table("PCIe=Skip - All"))[2] == ["DCGM ran no test"]
    raised, _, [cause] = saved(table("Persistence Mode=Fail", "Error=It is off for GPU 0"))
    assert (raised, "no GPU is blamed" in cause) == ({}, True)
