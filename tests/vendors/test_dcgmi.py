import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from healthguard.vendors.nvidia.dcgmi import judge_diagnostic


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
