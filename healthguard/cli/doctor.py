"""`healthguard doctor` and `healthguard counters`."""

import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from healthguard.model.errors import UserError
from healthguard.model.text import one_line, plural
from healthguard.terminal.options import CaFile, ConfigPath, Json, TokenFile, print_json

if TYPE_CHECKING:
    from healthguard.model.checkup import Coverage, DoctorProblem, DoctorReport

MAX_DETAILS = 3
MAX_LIKE = 8
"""How many problems of one kind are shown."""
_MAX_HOSTLIST = 200
_COLOURS = {"error": "red", "warning": "yellow"}
_INDENT = " " * 9

Controller = Annotated[
    list[str] | None,
    typer.Option(metavar="URL", envvar="HEALTHGUARD_CONTROLLER", help="The controller. Default: the one at `listen`."),
]


def doctor(
    config: ConfigPath,
    controller: Controller = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
    timeout: Annotated[str, typer.Option(metavar="60s", help="How long each check may take.")] = "60s",
    everything: Annotated[bool, typer.Option("--all", help="List every rule, node and example.")] = False,
    as_json: Json = False,
) -> None:
    """Check rules' data, names, permissions and notifiers. It changes nothing."""
    from healthguard.yamlconf.fields import read_duration

    try:
        seconds = read_duration(timeout)
    except ValueError as error:
        raise UserError(f"--timeout: {error}") from None
    if seconds <= 0:
        raise UserError("--timeout must be longer than 0s")
    with _doctor_report(config, ",".join(controller or ()) or None, token_file, ca_file, seconds) as report:
        if as_json:
            print_json(report)
        else:
            print_report(report, everything)
        sys.stdout.flush()
    if errors := [one for one in report.problems if one.severity == "error"]:
        raise UserError(f"doctor found {plural(len(errors), 'error')}; the first: {one_line(errors[0].summary, 200)}")


@contextmanager
def _doctor_report(
    path: Path, controller: str | None, token_file: Path | None, ca_file: Path | None, timeout: float
) -> Iterator["DoctorReport"]:
    """Gives the report before the event loop closes, because closing waits for threads stuck on a mount or on DNS."""
    import asyncio
    import logging

    import structlog

    from healthguard.config.settings import load_config
    from healthguard.tools.doctor.run import DoctorRun

    # All that the adapters would log is in the results.
    before = structlog.get_config()["wrapper_class"]
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.CRITICAL))
    try:
        with asyncio.Runner() as runner:
            yield runner.run(DoctorRun(load_config(path), timeout, ca_file).run(controller, token_file))
    finally:
        structlog.configure(wrapper_class=before)


def counters(
    exporter: Annotated[
        str | None, typer.Option(metavar="VERSION", help="Its release, image or tag. Default: what any 4.x knows.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Print a counters file for dcgm-exporter, with the fields that the rules need."""
    from healthguard.tools.doctor.counters import counters_file, rows

    text = counters_file(exporter)
    if as_json:
        print_json({"counters": [{"field": field, "type": kind, "help": words} for field, kind, words in rows(text)]})
    else:
        print(text, end="")


def _say(label: str, text: str, indent: str = _INDENT) -> None:
    """Wrapped on a terminal, and one line in a pipe."""
    width = max(60, shutil.get_terminal_size().columns) - len(indent) if sys.stdout.isatty() else sys.maxsize
    lines = textwrap.wrap(one_line(text, 10**6), width, break_long_words=False, break_on_hyphens=False)
    typer.echo(label + f"\n{indent}".join(lines))


def _some(items: Sequence[str], most: int | None, between: str) -> str:
    more = [f"and {len(items) - most} more"] if most and len(items) > most else []
    return between.join([*items[:most], *more])


def _print_problem(problem: "DoctorProblem", everything: bool) -> None:
    from healthguard.model.hosts import fold

    severity = problem.severity
    _say(typer.style(severity.upper().ljust(len(_INDENT)), fg=_COLOURS.get(severity), bold=True), problem.summary)
    if problem.nodes:
        hosts = fold(problem.nodes)
        _say(
            _INDENT, f"{plural(len(problem.nodes), 'node')}: {hosts if everything else one_line(hosts, _MAX_HOSTLIST)}"
        )
    if problem.rules:
        _say(_INDENT, f"{plural(len(problem.rules), 'rule')}: {_some(problem.rules, None if everything else 6, ', ')}")
    if problem.details:
        _say(_INDENT, _some(problem.details, None if everything else MAX_DETAILS, "; "))
    _say(_INDENT, f"fix: {problem.fix}")


def _print_rules(rules: Sequence["Coverage"], everything: bool) -> None:
    """Rules with the same coverage share a row."""
    from healthguard.terminal.printing import print_table

    rows: dict[tuple[str, str, str], list[str]] = {}
    for one in sorted(rules, key=lambda one: 2 if one.share is None else one.share):
        if everything or one.covered < one.total:
            share = f"{100 * one.covered // one.total}%" if one.total else "-"
            counts = f"{one.covered} of {plural(one.total, 'GPU' if one.scope == 'gpu' else one.scope)}"
            counts += f", {one.partly} in part" if one.partly else ""
            rows.setdefault((share, counts, ", ".join(one.missing)), []).append(one.rule)
    if rows:
        table = [(*row, cell) for row, names in rows.items() for cell in (names if everything else [", ".join(names)])]
        print_table(("data", "have it", "missing", "rule"), table)
    whole, idle = sum(one.share == 1 for one in rules), sum(not one.total for one in rules)
    print(f"{whole} of {plural(len(rules), 'rule')} have all their data; {idle} have nothing to judge.\n")


def print_report(report: "DoctorReport", everything: bool) -> None:
    print(f"Cluster {report.cluster}: {plural(report.nodes, 'node')}, {plural(report.gpus, 'GPU')} reporting\n")
    if report.gpus or everything:
        _print_rules(report.rules, everything)
    kinds = Counter[tuple[str, str]]()
    for problem in report.problems:
        kinds[problem.severity, problem.check] += 1
        if everything or kinds[problem.severity, problem.check] <= MAX_LIKE:
            _print_problem(problem, everything)
    if hidden := 0 if everything else sum(max(0, count - MAX_LIKE) for count in kinds.values()):
        print(f"... and {hidden} more like these; --all shows them")
    if report.passed:
        _say(typer.style("OK".ljust(len(_INDENT)), fg="green", bold=True), ", ".join(report.passed))
    counts = Counter[str](one.severity for one in report.problems)
    print("\n" + ", ".join(plural(counts[word], word) for word in ("error", "warning", "note")))
