"""What healthguard needs to know about a GPU vendor."""

import re
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from healthguard.model.errors import InputError, Problem
from healthguard.model.events import EventKind
from healthguard.model.report import Event, Report

if TYPE_CHECKING:
    from healthguard.vendors.metrics import Exporter
    from healthguard.vendors.probes import GpuProbe, KernelDriver

MAX_TEXT = 1000
"""How many characters of a kernel message an event keeps."""
CAVEAT = "caveat"
"""The key in a report's `notes` for what a reader of the verdict on a saved file must know too."""
AS_DESIGNED = ", as designed"
"""Ends the source of a report on the links that should be up. `check` takes them for what the node once had."""


class KernelParser:
    """Finds a driver's faults in the kernel messages of one boot, where one pattern for each kind is not enough."""

    unfinished = False
    """True while it waits for the next line of a message, which may lack the driver's prefix."""

    def __init__(self, uuids: dict[str, str]) -> None:
        self.uuids = uuids
        """The UUID of each GPU by its PCI address. A parser adds those that the driver logs."""

    def parse(self, text: str) -> Event | None:
        """The fault that this message reports or completes. The message is on one line."""
        return None


class Parsed(NamedTuple):
    reports: list[Report]
    problems: Sequence[Problem] = ()
    """The parts that could not be read. The reports hold the rest."""


class SavedFormat(NamedTuple):
    """The saved output of one tool. Its parser finds its own lines in a text, and skips all others."""

    name: str
    """What a message calls it."""
    mark: str
    """A regular expression that every text in this format has a match for."""
    parser: str
    """`module:function`. It is given the text, the node and the file's name, and returns `Parsed`, reports or None."""

    def read(self, text: str, node: str, file: str) -> Parsed:
        """Gives neither reports nor problems for a text in another format."""
        if not re.search(self.mark, text):
            return Parsed([])
        module, _, function = self.parser.partition(":")
        try:
            found = getattr(import_module(module), function)(text, node, file)
        except InputError as error:
            return Parsed([], error.problems)
        return found if isinstance(found, Parsed) else Parsed(found or [])


class Vendor:
    """One GPU vendor. A subclass overrides the members that it has something for.

    The core, the policy compiler and the agent all import this object. So its attributes are plain data, and each
    method imports what it needs when it is called. Only a probe does I/O.
    """

    name: str
    event_kinds: tuple[EventKind, ...] = ()
    """Its rows of `healthguard.catalogue`."""

    log_prefixes: tuple[str, ...] = ()
    """Only the kernel messages that start with one of these go to `kernel_parser`."""
    log_keywords: tuple[str, ...] = ()
    """Each log line that `kernel_parser` needs holds one of these. Other lines of a file are skipped quickly."""

    saved_formats: tuple[SavedFormat, ...] = ()
    """The output of its tools that `check` reads."""

    gpu_resources: str = "(?!)"
    """A regular expression for the Kubernetes extended resources that count as a node's GPUs."""
    pod_gpu_resources: str = "(?!)"
    """A regular expression for every resource through which a pod can hold a GPU or a part of one."""
    dra_drivers: tuple[str, ...] = ()
    node_labels: tuple[str, ...] = ()
    """The Kubernetes labels which say that a node has such a GPU."""

    def kernel_parser(self, uuids: dict[str, str]) -> KernelParser:
        return KernelParser(uuids)

    def open_probe(self, on_event: Callable[[Event], None] | None) -> "GpuProbe | None":
        """What reads this machine's GPUs, or None if the vendor's tools are not installed.

        With `on_event`, the probe also passes on the faults that the driver's library reports.
        """
        return None

    def kernel_driver(self) -> "KernelDriver | None":
        """How to tell from sysfs whether its kernel module has this machine's GPUs."""
        return None

    def why_unreadable(self, text: str, file: str) -> Problem | None:
        """What is wrong with a text that comes from one of its tools and gave no report."""
        return None

    def exporter(self) -> "Exporter | None":
        """The metrics of its Prometheus exporter."""
        return None
