"""Packs node updates into as few runs of scontrol as is safe. No I/O.

scontrol can read many commands from its input, but that input has no escapes. It splits at spaces outside quotes, and
keeps the quotes of every value but Reason. It passes control characters to readline, and without readline it starts a
new command after 4,095 bytes. So a command goes to the input only if none of this can change it. Any other command
gets a run of its own, in which each value is one argument.
"""

import re
from collections.abc import Iterator, Mapping

from msgspec import Struct

from healthguard.adapters.schedulers.slurm.nodes import NodeUpdate

MAX_LINE = 4000
LINES_PER_RUN = 100
NAMES_PER_LINE = 64

_NAME = re.compile(r"[\w.\-]+", re.ASCII)
_WORD = re.compile(r"[!-&(-~]+")
"""Printable ASCII without spaces and single quotes."""
_REASON = re.compile(r'Reason="[ !#-~]*"')
"""Printable ASCII without double quotes. A single quote is harmless only in the last word, which Reason is."""


class ScontrolRun(Struct, frozen=True):
    """One scontrol process."""

    nodes: list[str]
    args: list[bytes] = []
    input: bytes = b""


def is_plain_name(name: str) -> bool:
    """Whether scontrol takes it for one node, rather than for a list, an option or every node."""
    return bool(_NAME.fullmatch(name)) and not name.startswith("-") and name.upper() != "ALL"


def runs_for(updates: Mapping[str, NodeUpdate]) -> list[ScontrolRun]:
    """Raises ValueError for a name that is not plain."""
    runs = []
    lines: list[tuple[list[str], list[str]]] = []
    for nodes, update in _groups(updates):
        words = _words(nodes, update)
        if _fits_a_line(words):
            lines.append((nodes, words))
        else:
            runs.append(_alone(nodes, words))
    if len(lines) == 1:
        return [_alone(*lines[0]), *runs]
    batches = [lines[start : start + LINES_PER_RUN] for start in range(0, len(lines), LINES_PER_RUN)]
    return [*map(_together, batches), *runs]


def _alone(nodes: list[str], words: list[str]) -> ScontrolRun:
    return ScontrolRun(nodes, args=[word.encode(errors="surrogateescape") for word in words])


def _together(lines: list[tuple[list[str], list[str]]]) -> ScontrolRun:
    script = "".join(" ".join(words) + "\n" for _, words in lines)
    return ScontrolRun([node for nodes, _ in lines for node in nodes], input=script.encode())


def _groups(updates: Mapping[str, NodeUpdate]) -> Iterator[tuple[list[str], NodeUpdate]]:
    groups: dict[NodeUpdate, list[str]] = {}
    for name, update in updates.items():
        if not is_plain_name(name):
            raise ValueError(f"{name!r} is not the name of one node")
        groups.setdefault(update, []).append(name)
    for update, names in groups.items():
        # One refused node makes slurmctld skip the Weight of the whole list, after it has cleared their notes.
        size = NAMES_PER_LINE if update.weight is None else 1
        for start in range(0, len(names), size):
            yield names[start : start + size], update


def _words(nodes: list[str], update: NodeUpdate) -> list[str]:
    fields = {
        "NodeName": ",".join(nodes),
        "State": update.state,
        "Weight": update.weight,
        "Comment": update.comment,
        "Extra": update.extra,
        # scontrol strips a quote from either end, whether or not the other end has one.
        "Reason": None if update.reason is None else f'"{update.reason}"',
    }
    return ["update", *(f"{key}={value}" for key, value in fields.items() if value is not None)]


def _fits_a_line(words: list[str]) -> bool:
    return sum(len(word) + 1 for word in words) <= MAX_LINE and all(
        _REASON.fullmatch(word) or (_WORD.fullmatch(word) and word.count('"') % 2 == 0) for word in words
    )
