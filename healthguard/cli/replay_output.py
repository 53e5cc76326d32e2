"""What `policy replay` shows and writes."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from healthguard.model.errors import UserError
from healthguard.model.text import one_line, utc
from healthguard.terminal.printing import print_table
from healthguard.tools.replay import ReplayResult, tables
from healthguard.tools.replay.comparison import PolicyComparison

MAX_ROWS = 50
MAX_WARNINGS = 12


@contextmanager
def progress_bar(measured: bool) -> Iterator[Callable[[float], None]]:
    """Gives a function that takes the share done. A recording's length is not known, so its bar only moves."""
    if not sys.stderr.isatty():
        yield lambda done: None
        return
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("Replaying", total=1 if measured else None)
        yield lambda done: bar.update(task, completed=done)


def _print_rows(headings: Sequence[str], rows: Sequence[Sequence[object]], most: int | None = MAX_ROWS) -> None:
    if rows:
        print()
        print_table(headings, rows[:most])
    if most and len(rows) > most:
        print(f"... and {len(rows) - most} more; --json lists them all.")


def print_replay(result: ReplayResult) -> None:
    print(tables.extent(result), *tables.summary(result), sep="\n")
    _print_rows(tables.RULE_HEADINGS, list(map(tables.rule_row, tables.fired(result))), None)
    _print_rows(tables.XID_HEADINGS, list(map(tables.xid_row, result.fatal_xids)))
    _print_rows(tables.GROUP_HEADINGS, tables.group_rows(result))
    out_periods = [(period.node, utc(period.start), utc(period.to) or "still out") for period in result.out]
    _print_rows(("node", "out", "back"), out_periods)
    print()
    if quiet := tables.quiet(result):
        print(f"Never fired: {', '.join(quiet)}.")
    for data, title in (("none", "No data, so not tested"), ("partial", "Tested in part")):
        if lines := tables.lacking_lines(result, data):
            print(f"{title}:", *lines, sep="\n  ")
    print(f"\nRepairs: {result.assumptions.repairs}")
    for line in result.assumptions.unknown:
        print(f"Note: {one_line(line, 2000)}")


def check_writable(path: Path, read: Iterable[str | Path | None]) -> None:
    """Call it before the replay, which may take minutes. `read` are the files that the replay reads."""
    if os.path.isdir(path):
        raise UserError(f"cannot write {path}: it is a folder")
    if not os.path.isdir(path.parent):
        raise UserError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise UserError(f"cannot write {path}: permission denied")
    if os.path.exists(path) and any(name and os.path.exists(name) and path.samefile(name) for name in read):
        raise UserError(f"cannot write {path}: the replay reads that file")


def write_page(path: Path, result: ReplayResult, against: PolicyComparison | None) -> None:
    from healthguard.tools.replay.page import page

    try:
        path.write_text(page(result, against), "utf-8")
    except OSError as error:
        raise UserError(f"cannot write {path}: {(error.strerror or str(error)).lower()}") from None
