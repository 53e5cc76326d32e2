"""A comparison as Markdown for a pull request. Text from nodes and users goes in code spans, where it has no effect."""

import re
from itertools import count

from healthguard.model.text import one_line
from healthguard.tools.replay import changes, tables
from healthguard.tools.replay.comparison import PolicyComparison
from healthguard.tools.replay.result import ReplayResult

MAX_LENGTH = 60_000
"""GitHub refuses a comment of more than 65,536 characters."""
MAX_CELL = 200
MAX_NOTE = 1000
_ROWS = (25, 10, 3, 0)


def code(text: str) -> str:
    """In a table, a bar ends the cell even inside a code span, and a backslash would undo the bar's escape."""
    text = one_line(text, MAX_CELL).replace("\\|", "\\ |").replace("|", "\\|")
    runs = {len(run) for run in re.findall("`+", text)}
    quote = "`" * next(length for length in count(1) if length not in runs)
    return text and (f"{quote} {text} {quote}" if runs else f"`{text}`")


def _prose(text: str) -> str:
    """Escapes one of our own sentences. It may include the names of rules and of a time zone."""
    return re.sub(r"[\\`*_\[\]<>|&~#@]", r"\\\g<0>", one_line(text, MAX_NOTE))


def _section(section: changes.ComparisonSection, most: int) -> str:
    rows = section.rows[:most] if section.untrusted else section.rows
    cells = [[code(cell) if n in section.untrusted else cell for n, cell in enumerate(row)] for row in rows]
    lines = [f"| {' | '.join(row)} |" for row in (section.headings, ["---"] * len(section.headings), *cells)]
    if len(rows) < len(section.rows):
        lines += ["", f"... and {len(section.rows) - len(rows)} more; `--json` lists them all."]
    table = "\n".join(lines)
    if section.detail:
        return f"<details><summary>{section.title} ({len(section.rows)})</summary>\n\n{table}\n\n</details>"
    return f"### {section.title}\n\n{table}"


def markdown(result: ReplayResult, against: PolicyComparison) -> str:
    sections = [section for section in changes.sections(result, against) if section.rows]
    assumed = [result.assumptions.repairs, f"Night is {result.assumptions.night}.", *changes.notes(result, against)]
    head = ["## Policy replay", f"**{changes.verdict(result, against)}** {tables.extent(result)}"]
    head += map(_prose, tables.untested(result))
    tail = ["### Assumptions", "\n".join(f"- {_prose(line)}" for line in assumed)]
    texts = ("\n\n".join([*head, *(_section(section, most) for section in sections), *tail]) for most in _ROWS)
    return next(text for text in texts if len(text) <= MAX_LENGTH)
