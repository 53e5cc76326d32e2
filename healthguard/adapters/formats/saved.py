"""Reads a saved file of any format that `check` knows. The content decides the format, not the name."""

from collections.abc import Mapping

from healthguard.adapters.formats.exporters import looks_like_scrape, parse_scrape, tidy
from healthguard.adapters.formats.kernel_log import looks_like_kernel_log, may_hold_faults, parse_kernel_log
from healthguard.adapters.formats.reports import looks_like_reports, parse_reports
from healthguard.model.errors import InputError, Problem
from healthguard.model.report import Report
from healthguard.vendors.registry import VENDORS

_COMMANDS = [command for vendor in VENDORS for command in vendor.saved_commands]
KNOWN = (
    f"a kernel log, an exporter's scrape, the output of {', '.join(_COMMANDS[:-1])} or {_COMMANDS[-1]},"
    " or healthguard reports as JSON"
)


def parse_saved(text: str, node: str, file: str, metrics: Mapping[str, str]) -> list[Report]:
    """`node` is for a file that names no host. Raises InputError."""
    if not text.strip():
        raise InputError(Problem(file, None, f"it is empty; expected {KNOWN}"))
    if looks_like_reports(text):
        return parse_reports(text, file)
    output = tidy(text).replace("\xa0", " ")
    reports = parse_scrape(text, node, file, metrics) if looks_like_scrape(text) else _tool_output(output, node, file)
    if reports:
        # The file may also hold a kernel log, and the faults in that log must not be lost.
        logs = parse_kernel_log(text, node, file) if may_hold_faults(output) else []
        return reports + [log for log in logs if log.events]
    logs = parse_kernel_log(text, node, file) if looks_like_kernel_log(text) else []
    if not any(log.events for log in logs):
        for vendor in VENDORS:
            if problem := vendor.why_unreadable(output, file):
                raise InputError(problem)
    if not logs:
        raise InputError(Problem(file, None, f"its format is not one that healthguard reads; expected {KNOWN}"))
    return logs


def _tool_output(text: str, node: str, file: str) -> list[Report] | None:
    """The default vendor is tried last, because its readers accept the most kinds of text."""
    return next(filter(None, (vendor.parse_saved(text, node, file) for vendor in reversed(VENDORS))), None)
