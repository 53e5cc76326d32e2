"""The fleet map of the web UI, as a few arrays.

The layout says where each GPU is drawn, and changes seldom. The state says how each is doing. Both are filled by
generators that yield between parts, so that the caller can let the event loop do other work.
"""

import re
import zlib
from collections.abc import Iterator
from enum import IntFlag

import msgspec
import numpy as np
from msgspec import Struct

from healthguard.core.queries import Queries
from healthguard.core.queries.columns import NodeRows, NodeSummary
from healthguard.core.queries.values import IncidentInfo
from healthguard.features.webui.plots import PlotChoice, choice
from healthguard.features.webui.recent_series import quantities
from healthguard.model.findings import Action, Severity, State, weight
from healthguard.model.signals import Scope
from healthguard.model.status import Standing

PART = 256
BLOCK = 16
"""Nodes without a rack are shown in blocks of this many."""
MAX_NOTES = 500
MAX_INCIDENTS = 50
NAMED = 6
"""How many of an incident's nodes are named."""
STATES = (State.HEALTHY, State.UNKNOWN, State.DEGRADED, State.UNHEALTHY)
"""A state's index here is its code, which is in the two lowest bits of a node's or a GPU's byte."""


class NodeFlag(IntFlag):
    OUT = 4
    AVOIDED = 8
    OVER_LIMIT = 16
    SILENCED = 32
    MAINTENANCE = 64
    NOT_OUT = 128
    """It should be out, and its schedulers do not show that."""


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


def fleet_sizes(queries: Queries) -> tuple[int, ...]:
    """Cheap to get, and it changes with most changes of the layout."""
    return queries.node_count, queries.columns.subject_count(Scope.GPU), queries.budget().managed


class MapLayout:
    """Nodes by rack, and their GPUs by index."""

    def __init__(self) -> None:
        self.keys: list[str] = []
        self.node_rows = self.gpu_rows = np.empty(0, np.intp)
        self.version = 0
        self.encoded = b""

    def fill(self, queries: Queries) -> Iterator[None]:
        by_rack: dict[str | None, list[tuple[str, NodeRows]]] = {}
        keys = queries.node_keys()
        for start in range(0, len(keys), PART):
            yield
            for node in queries.columns.node_rows(keys[start : start + PART]):
                by_rack.setdefault(node.rack, []).append((_natural(node.name), node))
        yield
        racks: list[tuple[str, int]] = []
        nodes: list[NodeRows] = []
        for rack in sorted(by_rack, key=lambda rack: (rack is None, _natural(rack or ""))):
            members = [node for _, node in sorted(by_rack[rack], key=lambda pair: pair[0])]
            nodes += members
            if rack is None:
                blocks = (members[start : start + BLOCK] for start in range(0, len(members), BLOCK))
                racks += [(" – ".join(dict.fromkeys((one[0].name, one[-1].name))), len(one)) for one in blocks]
            else:
                racks.append((rack, len(members)))
        yield
        self.keys = [node.key for node in nodes]
        self.node_rows = np.array([node.row for node in nodes], np.intp)
        self.gpu_rows = np.array([row for node in nodes for row in node.gpu_rows], np.intp)
        yield
        body = {
            "racks": racks,
            "names": [node.name for node in nodes],
            "gpus": [len(node.gpu_rows) for node in nodes],
            "indexes": [index for node in nodes for index in node.gpu_indexes],
        }
        self.version = zlib.crc32(msgspec.json.encode(body))
        self.encoded = msgspec.json.encode({"version": self.version, **body})


class MapState(Struct):
    """`nodes` and `gpus` have one byte for each, in the layout's order. JSON has them in base64."""

    layout: int = 0
    nodes: bytes = b""
    gpus: bytes = b""
    notes: dict[int, str] = {}
    """The most important finding of each of the sickest nodes, by the node's position."""
    signals: list[PlotChoice] = []

    def fill(self, queries: Queries, layout: MapLayout, now: float) -> Iterator[None]:
        columns, notes = queries.columns, {}
        nodes = bytearray((~columns.fresh(Scope.NODE, now)[layout.node_rows]).tobytes())
        gpus = (~columns.fresh(Scope.GPU, now)).astype(np.uint8)
        for start in range(0, len(layout.keys), PART):
            yield
            keys = layout.keys[start : start + PART]
            summaries = columns.node_summaries(keys)
            for position, key in enumerate(keys if summaries else (), start):
                if (node := summaries.get(key)) is None:
                    continue
                nodes[position] = max(nodes[position], STATES.index(node.state)) | _flags(node)
                if node.summary is not None:
                    notes[position] = node.summary
                for row, state in node.gpu_states:
                    if row < len(gpus):
                        gpus[row] = max(gpus[row], STATES.index(state))
        self.layout, self.nodes, self.gpus = layout.version, bytes(nodes), gpus[layout.gpu_rows].tobytes()
        self.notes = {at: notes[at] for at in sorted(notes, key=lambda at: -(nodes[at] & 3))[:MAX_NOTES]}
        yield
        offered = quantities(queries, Scope.GPU, everything=True).values()
        fresh = {name for name, signal in columns.signals(Scope.GPU).items() if columns.any_fresh(signal, None, now)}
        self.signals = [choice(one) for one in offered if one.signal.name in fresh]


def _flags(node: NodeSummary) -> int:
    is_out = node.standing in (Standing.OUT, Standing.STILL_OUT)
    flags = NodeFlag.OUT if is_out else NodeFlag.AVOIDED if node.action is Action.AVOID else 0
    flags |= NodeFlag.NOT_OUT if node.standing is Standing.NOT_OUT and not node.over_limit else 0
    flags |= NodeFlag.OVER_LIMIT if node.over_limit else 0
    return flags | (NodeFlag.SILENCED if node.silenced else 0) | (NodeFlag.MAINTENANCE if node.in_maintenance else 0)


def values(queries: Queries, layout: MapLayout, signal: str, now: float) -> bytes | None:
    """A little-endian 32-bit float for each GPU, NaN where unknown. None for a signal that no GPU has had."""
    quantity = quantities(queries, Scope.GPU, everything=True).get(signal)
    return queries.columns.measure(quantity, layout.gpu_rows, now).astype("<f4").tobytes() if quantity else None


def open_incidents(queries: Queries) -> tuple[list[OpenIncident], int]:
    """The most severe and latest pages and tickets, and how many there are in all."""
    shown = [
        OpenIncident(one.key, one.severity, one.opened, _summary(queries, one), one.nodes[:NAMED], len(one.nodes))
        for one in queries.incidents(limit=MAX_INCIDENTS)
        if one.severity is not Severity.INFO
    ]
    counts = queries.incident_counts()
    return shown, counts.total() - counts[Severity.INFO]


def _summary(queries: Queries, incident: IncidentInfo) -> str:
    """An incident that was sent to no notifier has no summary, so that of its most important finding is used.

    The summary is that of the last message, which may be old. So what it says was done about its node is replaced.
    """
    fault, found, _ = incident.summary.partition(". Node ")
    if found and len(incident.nodes) == 1 and (key := queries.node_key(incident.nodes[0])):
        return f"{fault}. Node {queries.outcome(key)}."
    if incident.summary:
        return incident.summary
    keys = filter(None, map(queries.node_key, incident.nodes[:NAMED]))
    findings = [one.finding for key in keys for one in queries.findings(key) if one.finding.incident == incident.key]
    return (max(findings, key=weight).summary if findings else "") or incident.rule
