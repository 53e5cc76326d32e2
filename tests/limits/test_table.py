from pathlib import Path

from healthguard.agent.sender import BATCH
from healthguard.cli.inputs import MAX_SAVED
from healthguard.config.files import MAX_BYTES
from healthguard.config.settings import LimitsSection
from healthguard.controller import bodies, intake
from healthguard.documents import tree
from healthguard.engine.attribution import MAX_JOBS_PER_GPU
from healthguard.formats import nvidia_smi, recording, reports
from healthguard.model.durations import parse_duration
from healthguard.model.hosts import MAX_HOSTS
from healthguard.policy import compiler, conditions, grammar
from healthguard.sources import exporter, prometheus
from healthguard.workbench.policy_tests import scene, series

PAGE = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
ROWS = {
    "Request body": bodies.MAX_BODY,
    "JSON values": reports.MAX_VALUES,
    "GPUs in a report": intake.MAX_GPUS,
    "Ports": intake.MAX_PORTS,
    "Events in a report": intake.MAX_EVENTS,
    "Jobs in": intake.MAX_JOBS,
    "Signals": intake.MAX_SIGNALS,
    "Jobs on": MAX_JOBS_PER_GPU,
    "Check names": intake.MAX_CHECK_NAMES,
    "Source names": intake.MAX_SOURCE_NAMES,
    "Nodes (": LimitsSection().max_nodes,
    "Reports a second": LimitsSection().reports_per_second,
    "Work": intake.WORK_PER_SECOND,
    "Findings": intake.CLOSINGS_PER_HOUR,
    "Large body": bodies.LARGE,
    "Large bodies arriving at once from": bodies.LARGE_AT_ONCE_EACH,
    "Large bodies arriving at once in": bodies.LARGE_AT_ONCE,
    "Refused large": bodies.WASTE_PER_SECOND,
    "Time for a body": bodies.BODY_TIMEOUT,
    "Time that a connection": bodies.IDLE_TIMEOUT,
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
    "An exporter": exporter.MAX_BYTES,
    "A Prometheus": prometheus.MAX_BYTES,
    "A file": MAX_SAVED,
    "A line": recording.MAX_LINE,
    "Nodes in": scene.MAX_NODES,
    "GPUs on": scene.MAX_GPUS,
    "Steps": series.MAX_STEPS,
    "Events in a policy": scene.MAX_EVENTS,
    "Samples": scene.MAX_SAMPLES,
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
        f"is {intake.RESEATING} more",
        f"over {intake.HEAVY:,} work",
        f"have {intake.MAX_WAITING} waiting",
    ):
        assert words in PAGE
    assert nvidia_smi.MAX_GPUS == intake.MAX_GPUS
