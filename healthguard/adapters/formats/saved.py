"""A saved file of any format that `check` reads, told by its content."""

from collections.abc import Mapping

from healthguard.adapters.formats.amd_smi import looks_like_amd_smi, parse_amd_smi
from healthguard.adapters.formats.exporters import looks_like_scrape, parse_scrape, tidy
from healthguard.adapters.formats.kernel_log import looks_like_kernel_log, may_hold_faults, parse_kernel_log
from healthguard.adapters.formats.nvidia_smi import parse_nvidia_smi, why_unreadable
from healthguard.adapters.formats.reports import looks_like_reports, parse_reports
from healthguard.model.errors import InputError, Problem
from healthguard.model.report import Report

KNOWN = (
    "a kernel log, an exporter's scrape, the output of `nvidia-smi -q [-x]`, `nvidia-smi --query-gpu` (with its"
    " header) or `amd-smi metric --json`, or healthguard reports as JSON"
)


def parse_saved(text: str, node: str, file: str, metrics: Mapping[str, str]) -> list[Report]:
    """`node` is for a file that names no host. Raises InputError."""
    if not text.strip():
        raise InputError(Problem(file, None, f"it is empty; expected {KNOWN}"))
    if looks_like_reports(text):
        return parse_reports(text, file)
    output = tidy(text).replace("\xa0", " ")
    if looks_like_scrape(text):
        reports: list[Report] | None = parse_scrape(text, node, file, metrics)
    elif looks_like_amd_smi(output):
        reports = parse_amd_smi(output, node, file)
    else:
        reports = parse_nvidia_smi(output, node, file)
    if reports:
        # Two commands' output in one file: a fault in the log must not be lost behind the other.
        logs = parse_kernel_log(text, node, file) if may_hold_faults(output) else []
        return reports + [log for log in logs if log.events]
    logs = parse_kernel_log(text, node, file) if looks_like_kernel_log(text) else []
    if not any(log.events for log in logs) and (problem := why_unreadable(output, file)):
        raise InputError(problem)
    if not logs:
        raise InputError(Problem(file, None, f"its format is not one that healthguard reads; expected {KNOWN}"))
    return logs
