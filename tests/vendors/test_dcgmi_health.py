import json

import pytest

from healthguard.vendors.nvidia.dcgmi_health import parse_health


def table(overall, *incidents):
    rows = [("Overall Health", overall)]
    for group, index, system, result, lines in incidents:
        rows += [(group, ""), (f"-> {index}", result), ("   -> Errors", ""), (f"      -> {system}", result)]
        rows += [("", line) for line in lines]
    return (
        "| Health Monitor Report |\n" + "".join(f"| {label:25} | {value:56} |\n" for label, value in rows) + "+----+\n"
    )


def document(overall, *incidents):
    body = {"Overall Health": {"value": overall}}
    for group, index, system, result, lines in incidents:
        errors = {"Errors": {"children": {system: {"overflow": lines, "value": result}}}}
        body.setdefault(group, {"children": {}})["children"][str(index)] = {"children": errors, "value": result}
    return json.dumps({"body": body, "header": ["Health Monitor Report"]}, indent=2)


LAYOUTS = pytest.mark.parametrize("layout", [table, document])


@LAYOUTS
def test_each_incident_means_what_it_does_in_a_scrape(layout):
    text = layout(
        "Failure",
        ("GPU", 1, "Memory system", "Failure", ["Two double-bit", "errors."]),
        ("GPU", 2, "PCIe system", "Warning", ["Many replays."]),
        ("GPU", 3, "Power system", "Warning", ["Clocks were held down."]),
        ("GPU", 4, "Memory system", "Failure", ["Detected XID 94."]),
    )
    [report], problems = parse_health(text, "n", "saved")
    found = {gpu.index: list(gpu.signals) for gpu in report.gpus}
    assert (found, problems) == ({1: ["vendor_unhealthy"], 2: ["vendor_warning"], 4: ["vendor_warning"]}, [])
    assert report.notes["vendor_unhealthy"] == "DCGM says of GPU 1: Memory system: Failure: Two double-bit errors."
    assert "GPU 3: Power system" in report.notes["caveat"]


@LAYOUTS
def test_a_healthy_run_has_a_reading_and_no_gpu(layout):
    [report], problems = parse_health(layout("Healthy"), "n", "saved")
    assert (report.signals, report.gpus, problems) == ({"driver_failed": 0}, None, [])


@LAYOUTS
@pytest.mark.parametrize("incidents", [[], [("Switch", 8, "NVSwitch", "Failure", ["A fatal error."])]])
def test_a_failure_that_names_no_gpu_is_not_judged(layout, incidents):
    [problem] = parse_health(layout("Failure", *incidents), "n", "saved").problems
    assert "Failure" in problem.cause


def test_the_same_words_in_other_text_are_skipped():
    assert parse_health("Overall Health: Healthy\n", "n", "saved") == ([], ())
