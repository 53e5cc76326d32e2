"""The whole fleet as a few columns, for the web page.

Where each GPU sits changes seldom, and is kept apart from its state. Both are filled a part at a time, by generators
that yield between parts, so that the caller can let other work in.
"""

import re
import zlib
from collections.abc import Iterator
from enum import IntFlag

import msgspec
import numpy as np
from msgspec import Struct

from healthguard.core.core import Core
from healthguard.core.fleet.subjects import Node
from healthguard.core.plots import Choice, choice
from healthguard.core.traces import measure, quantities
from healthguard.core.views import listed_gpus
from healthguard.model.findings import Action, Severity, State, state_of, weight
from healthguard.model.selector import Facts
from healthguard.model.signals import Scope

PART = 256
BLOCK = 16
"""Nodes without a rack are shown in blocks of this many."""
MAX_NOTES = 500
MAX_INCIDENTS = 50
STATES = (State.HEALTHY, State.UNKNOWN, State.DEGRADED, State.UNHEALTHY)
"""A state's place here is its code, in the two lowest bits of a node's or a GPU's byte."""


class Flag(IntFlag):
    OUT = 4
    AVOIDED = 8
    OVER_LIMIT = 16
    SILENCED = 32
    MAINTENANCE = 64


class OpenIncident(Struct):
    key: str
    severity: Severity
    opened: float
    summary: str
    nodes: list[str]
    """The first few."""
    node_count: int


def _natural(name: str) -> str:
    """Sorts gpu2 before gpu10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name.lower())


def rack_of(core: Core, node: Node) -> str | None:
    """A node that is in several goes by the first."""
    return next(iter(core.options.incidents.racks.of(node.facts or Facts(node.name))), None)


def census(core: Core) -> tuple[int, ...]:
    """Changes with most changes of the layout, and costs nothing."""
    fleet = core.engine.fleet
    return len(fleet.nodes), len(fleet.subjects[Scope.GPU]), len(core.planner.managed)


class Layout:
    """Nodes by rack, and their GPUs by index."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.node_rows = self.gpu_rows = np.empty(0, np.intp)
        self.version = 0
        self.encoded = b""

    def fill(self, core: Core) -> Iterator[None]:
        by_rack: dict[str | None, list[tuple[str, Node]]] = {}
        for number, node in enumerate(list(core.engine.fleet.nodes.values())):
            if node.present:
                by_rack.setdefault(rack_of(core, node), []).append((_natural(node.name), node))
            if number % PART == 0:
                yield
        racks: list[tuple[str, int]] = []
        for rack in sorted(by_rack, key=lambda rack: (rack is None, _natural(rack or ""))):
            nodes = [node for _, node in sorted(by_rack[rack], key=lambda pair: pair[0])]
            self.nodes += nodes
            if rack is None:
                blocks = (nodes[start : start + BLOCK] for start in range(0, len(nodes), BLOCK))
                racks += [(" – ".join(dict.fromkeys((one[0].name, one[-1].name))), len(one)) for one in blocks]
            else:
                racks.append((rack, len(nodes)))
        counts, rows, indexes = [], [], []
        for number, node in enumerate(self.nodes):
            if number % PART == 0:
                yield
            gpus = listed_gpus(node)
            counts.append(len(gpus))
            rows += [gpu.row for gpu in gpus]
            indexes += [gpu.record.identity.index for gpu in gpus]
        yield
        self.node_rows = np.array([node.row for node in self.nodes], np.intp)
        self.gpu_rows = np.array(rows, np.intp)
        body = {"racks": racks, "names": [node.name for node in self.nodes], "gpus": counts, "indexes": indexes}
        self.version = zlib.crc32(msgspec.json.encode(body))
        self.encoded = msgspec.json.encode({"version": self.version, **body})


class Picture(Struct):
    """Columns are in the layout's order. Bytes are base64 in JSON."""

    layout: int = 0
    nodes: bytes = b""
    gpus: bytes = b""
    notes: dict[int, str] = {}
    """The lead finding of the nodes that are worst off, by their place."""
    signals: list[Choice] = []

    def fill(self, core: Core, layout: Layout, now: float) -> Iterator[None]:
        fleet, table = core.engine.fleet, core.engine.fleet.tables[Scope.GPU]
        table.flush()
        fresh = core.engine.staleness.fresh(layout.node_rows, now)
        nodes = bytearray(not one for one in fresh)
        gpus = (table.heard.data <= now - table.stale_after).astype(np.uint8)
        notes: dict[int, str] = {}
        for place, node in enumerate(layout.nodes):
            if place % PART == 0:
                yield
            nodes[place] |= _flags(core, node)
            if not node.findings or fleet.nodes.get(node.key) is not node:
                continue
            findings = [case.finding for case in node.findings.values()]
            nodes[place] = nodes[place] & ~3 | STATES.index(state_of(findings, fresh[place]))
            notes[place] = max(findings, key=weight).summary
            for case in node.findings.values():
                if case.subject.scope is Scope.GPU and (row := case.subject.row) < len(gpus):
                    gpus[row] = max(gpus[row], STATES.index(state_of([case.finding], True)))
        self.layout, self.nodes, self.gpus = layout.version, bytes(nodes), gpus[layout.gpu_rows].tobytes()
        self.notes = {place: notes[place] for place in sorted(notes, key=lambda at: -(nodes[at] & 3))[:MAX_NOTES]}
        yield
        heard = {name for name, series in table.series.items() if series.fresh(table.everything, now).any()}
        offered = quantities(core.engine, Scope.GPU, everything=True).values()
        self.signals = [choice(one) for one in offered if one.signal.name in heard]


def _flags(core: Core, node: Node) -> int:
    flags = 0
    if plan := core.planner.plans.get(node.key):
        flags |= Flag.OUT if plan.action.out else Flag.AVOIDED if plan.action is Action.AVOID else 0
        flags |= Flag.OVER_LIMIT if plan.over_limit else 0
    return flags | (Flag.SILENCED if node.record.silence else 0) | (Flag.MAINTENANCE if node.in_maintenance else 0)


def values(core: Core, layout: Layout, signal: str, now: float) -> bytes | None:
    """A little-endian 32-bit float for each GPU, NaN where unknown. None for a signal that no GPU has had."""
    quantity = quantities(core.engine, Scope.GPU, everything=True).get(signal)
    return measure(core.engine, quantity, layout.gpu_rows, now).astype("<f4").tobytes() if quantity else None


def open_incidents(core: Core) -> tuple[list[OpenIncident], int]:
    """The gravest and latest, and how many there are."""
    incidents = [one for one in core.incidents.incidents.values() if one.severity is not Severity.INFO]
    incidents.sort(key=lambda one: (one.severity.rank, one.opened), reverse=True)
    shown = []
    for one in incidents[:MAX_INCIDENTS]:
        names = list(dict.fromkeys(name for member in one.members.values() for name in member.nodes))
        summary = one.summary or _untold(core, one.key, names[:6]) or one.rule
        shown.append(OpenIncident(one.key, one.severity, one.opened, summary, names[:6], len(names)))
    return shown, len(incidents)


def _untold(core: Core, key: str, names: list[str]) -> str:
    """An incident that no channel takes has no headline, so its lead finding speaks for it."""
    nodes = filter(None, map(core.engine.fleet.find, names))
    findings = [case.finding for node in nodes for case in node.findings.values() if case.finding.incident == key]
    return max(findings, key=weight).summary if findings else ""
