from pathlib import Path

from healthguard.adapters.formats import parallel_shell, reports
from healthguard.adapters.sources import exporter, prometheus
from healthguard.agent.sender import BATCH
from healthguard.cli.inputs import MAX_SAVED
from healthguard.config.files import MAX_BYTES
from healthguard.config.sections import LimitsSection
from healthguard.controller.http import body_reader, report_limits
from healthguard.core.rules.ingest.attribution import MAX_JOBS_PER_GPU
from healthguard.features.recording import reader as recording
from healthguard.model.durations import parse_duration
from healthguard.model.hosts import MAX_HOSTS
from healthguard.policy import compiler, conditions, grammar
from healthguard.tools.policy_test import fixture, series
from healthguard.vendors.nvidia import smi as nvidia_smi
from healthguard.yamlconf import tree

PAGE = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
ROWS = {
    "Request body": body_reader.MAX_BODY,
    "JSON values": reports.MAX_VALUES,
    "GPUs in a report": report_limits.MAX_GPUS,
    "Ports": report_limits.MAX_PORTS,
    "Events in a report": report_limits.MAX_EVENTS,
    "A report's events": report_limits.MAX_EVENT_WORK,
    "Jobs in": report_limits.MAX_JOBS,
    "Signals": report_limits.MAX_SIGNALS,
    "Jobs on": MAX_JOBS_PER_GPU,
    "Check names": report_limits.MAX_CHECK_NAMES,
    "Source names": report_limits.MAX_SOURCE_NAMES,
    "Nodes (": LimitsSection().max_nodes,
    "Reports a second": LimitsSection().reports_per_second,
    "Work": report_limits.WORK_PER_SECOND,
    "Findings": report_limits.CLOSINGS_PER_HOUR,
    "Large body": body_reader.LARGE,
    "Large bodies arriving at once from": body_reader.LARGE_AT_ONCE_EACH,
    "Large bodies arriving at once in": body_reader.LARGE_AT_ONCE,
    "Refused large": body_reader.WASTE_PER_SECOND,
    "Time for a body": body_reader.BODY_TIMEOUT,
    "Time that a connection": body_reader.IDLE_TIMEOUT,
    "Policy, test": MAX_BYTES,
    "Characters of YAML": tree.MAX_CHARACTERS,
    "YAML values": tree.MAX_VALUES,
    "YAML nesting": tree.MAX_DEPTH,
    "Rules": compiler.MAX_RULES,
    "Characters of a condition": grammar.MAX_LENGTH,
    "Depth": conditions.MAX_DEPTH,
    "Window length": conditions.MAX_WINDOW,
    "Different windows": compiler.MAX_WINDOWS,
    "Hosts in a hostlist": MAX_HOSTS,
    "Hosts in all": tree.MAX_NAMED_HOSTS,
    "XML": 0,
    "Hosts in the output": parallel_shell.MAX_HOSTS,
    "An exporter": exporter.MAX_BYTES,
    "A Prometheus": prometheus.MAX_BYTES,
    "A file": MAX_SAVED,
    "A line": recording.MAX_LINE,
    "Nodes in": fixture.MAX_NODES,
    "GPUs on": fixture.MAX_GPUS,
    "Steps": series.MAX_STEPS,
    "Events in a policy": fixture.MAX_EVENTS,
    "Samples": fixture.MAX_SAMPLES,
}


def number(text):
    if text[-1] in "smd":
        return parse_duration(text)
    digits, _, unit = text.partition(" ")
    return int(digits.replace(",", "")) * {"": 1, "KiB": 2**10, "MiB": 2**20}[unit]


def test_the_table_gives_the_limits_in_the_code():
    rows = [line[2:].split(" | ") for line in PAGE.splitlines() if line.startswith("| ")][1:]
    for (title, text, _), (start, value) in zip(rows, ROWS.items(), strict=True):
        assert title.startswith(start) and number(text) == value, title
    for words in (
        f"sends {BATCH} at",
        f"is {report_limits.DEVICE_CHANGE} more",
        f"over {report_limits.HEAVY:,} work",
        f"have {report_limits.MAX_WAITING} waiting",
    ):
        assert words in PAGE
    assert nvidia_smi.MAX_GPUS == report_limits.MAX_GPUS
