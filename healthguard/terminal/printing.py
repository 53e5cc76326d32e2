"""Results as text for people. Whatever came from a node or a user is cleaned of control characters first."""

import csv
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence

import typer

from healthguard.model.findings import Action, Finding
from healthguard.model.text import csv_cell, one_line

WIDTH = 80
_COLOURS = {
    **dict.fromkeys(("unhealthy", "page", "out"), "red"),
    **dict.fromkeys(("degraded", "ticket", "fault pending"), "yellow"),
    **dict.fromkeys(("healthy", "back", "resolved"), "green"),
    "simulated": "cyan",
}


def coloured(word: str, width: int = 0) -> str:
    return typer.style(word.upper().ljust(width), fg=_COLOURS.get(word), bold=word in _COLOURS)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Rows wrap to a terminal's width, and stay on one line each in a pipe."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading.upper(), overflow="fold")
    for row in rows:
        table.add_row(*(Text(one_line(str(cell)), _COLOURS.get(str(cell), "")) for cell in row))
    console = Console(width=shutil.get_terminal_size().columns if sys.stdout.isatty() else 2000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_csv(headings: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Every cell is quoted, so that a spreadsheet which also splits at semicolons finds no formula inside one."""
    print(",".join(headings))
    csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_ALL).writerows(map(csv_cell, row) for row in rows)


def finding_line(finding: Finding) -> str:
    traits: list[str] = [finding.severity, *([finding.action] if finding.action is not Action.NONE else [])]
    traits += ["dry run"] if finding.dry_run else []
    times = f" [{finding.count} events]" if finding.count > 1 else ""
    return one_line(f"{finding.rule} ({', '.join(traits)}): {finding.summary}{times}")


def wrap(text: str, first: str = "  ", hang: int = 2) -> str:
    """Removes control characters and wraps the text. `hang` is the extra indent of lines after the first."""
    indent = " " * (len(first) + hang)
    return textwrap.fill(
        one_line(text, 4000), WIDTH, initial_indent=first, subsequent_indent=indent, break_on_hyphens=False
    )
