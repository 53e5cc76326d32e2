"""What the readers of nvidia-smi's XML, text and CSV have in common: each turns its layout into snapshots of cells."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from healthguard.vendors.readings import words

FAILURE = re.compile(
    r"^[^\S\n]*+(Unable to determine the device handle for gpu|No devices were found|NVIDIA-SMI has failed"
    r"|NVIDIA-SMI couldn't find|Failed to initialize NVML|Field \"[^\"\n]*\" is not a valid field).*",
    re.IGNORECASE | re.MULTILINE,
)
"""nvidia-smi can print these errors in the middle of any layout."""
SOME_GPUS = re.compile(
    r"nvidia-smi.{0,200} (?:-i|--id)\b"
    r"|\b(?:docker|podman|nerdctl|apptainer|singularity) (?:run|exec) .{0,500}nvidia-smi"
)
"""A command that sees only some of the node's GPUs, or none."""
HEADINGS = ("driverversion", "kmdversion", "attachedgpus")
DEEPEST = 8
"""No field is in more sections than this."""


@lru_cache(maxsize=4096)
def key(path: str) -> str:
    """A field's path without case or punctuation. Drivers before 535 say `throttle` where later ones say `event`."""
    return re.sub(r"[^a-z0-9]", "", path.lower()).replace("clocksthrottle", "clocksevent")


class SmiCell(NamedTuple):
    key: str
    text: str
    line: int = 1


@dataclass
class SmiGpu:
    """The cells of one GPU, in the order of the output."""

    cells: list[SmiCell] = field(default_factory=list)
    line: int = 1


@dataclass
class SmiSnapshot:
    """The output of one run of nvidia-smi."""

    query: object = None
    """What was asked for. A later snapshot of the same query replaces this one, and one of another adds to it."""
    entries: list[SmiGpu] = field(default_factory=list)
    driver: str | None = None
    attached: int | None = None
    """The number of GPUs in the machine. With `-i` fewer are listed, so a shorter list does not mean a lost GPU."""
    problems: list[tuple[int, str]] = field(default_factory=list)
    """The line and the cause, for each part that could not be read."""
    caveat: str | None = None

    def take_heading(self, name: str, text: str) -> None:
        """Takes one of `HEADINGS`. From driver 610 on, a notice in brackets follows the version."""
        if name == "attachedgpus":
            self.attached = whole_number(text)
        else:
            self.driver = self.driver or words(text.partition("[")[0])


def whole_number(text: str | None) -> int | None:
    found = re.fullmatch(r"([0-9]{1,10})(?:[.,]0+)?", (text or "").strip())
    return int(found[1]) if found else None
