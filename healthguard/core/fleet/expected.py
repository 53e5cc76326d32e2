"""The node signals that say how many GPUs and ports a node has, and how many it should have.

What a node should have comes from its scheduler, its labels, a site's query, or similar nodes (census.py). While a
finding says that it is short, that number is stored, so the finding stays when the evidence goes away. A release stores
the number that the node has, until it has more.
"""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from healthguard.core.fleet.census import Build, Verdict, build_of, known_gpus, verdicts_of
from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.interning import without
from healthguard.core.fleet.offers import GpuOffer
from healthguard.core.fleet.records import Baseline
from healthguard.core.fleet.subjects import ActiveFinding, GpuSubject, Node
from healthguard.core.fleet.table import Floats, Indexes, any_of
from healthguard.model.signals import Scope, is_measured

MAX_AT_ONCE = 2048
"""How many changed nodes a controller looks at in one interval. A start changes all, and must not delay a cordon."""
_COUNT, _EXPECTED, _WITHHELD, _PORTS_UP = "gpu_count", "gpu_count_expected", "gpus_withheld", "ports_up"
_GPUS_ABSENT, _OFFERED, _PORTS_ABSENT = "gpus_absent", "offers_absent_gpu", "ports_absent"
_SHORTFALLS = {Scope.GPU: {_EXPECTED, _GPUS_ABSENT, _OFFERED}, Scope.PORT: {_PORTS_ABSENT}}
"""A finding whose rule reads one of these says that its node has too few such devices."""
_NOTED = {_GPUS_ABSENT, _OFFERED, _PORTS_ABSENT}
"""The node's note on one of these says where the expected number came from."""
_STILL_EXPECTED = "that many were expected when this was found"


def shortfalls_in(findings: Iterable[ActiveFinding]) -> set[Scope]:
    """The kinds of device of which these findings say that a node has too few."""
    own = [active for active in findings if isinstance(active.subject, Node)]
    return {scope for scope, names in _SHORTFALLS.items() if any(active.reads(*names) for active in own)}


def accept_count(fleet: Fleet, node: Node, scope: Scope) -> None:
    """A person has said that the node has as many GPUs, or ports, as it should."""
    count = len(known_gpus(node) if scope is Scope.GPU else node.ports)
    _set_baseline(fleet, node, scope, Baseline(count, accepted=True))
    for series in (fleet.tables[Scope.NODE].series[name] for name in _SHORTFALLS[scope]):
        series.stamp.set(node.row, -np.inf)


def _set_baseline(fleet: Fleet, node: Node, scope: Scope, baseline: Baseline | None) -> None:
    if baseline != node.record.baselines.get(scope.value):
        others = without(node.record.baselines, scope.value)
        fleet.update(node, baselines={**others, scope.value: baseline} if baseline else others)


class ExpectedHardware:
    """Owns each node's build and verdict. `RuleEngine` calls `listed` for each batch, and `write` once an interval."""

    def __init__(self, fleet: Fleet, offline: bool) -> None:
        self._at_once = None if offline else MAX_AT_ONCE
        self._fleet, self._nodes = fleet, (nodes := fleet.tables[Scope.NODE])
        for name in (_COUNT, _EXPECTED, _WITHHELD, _GPUS_ABSENT, _OFFERED, _PORTS_ABSENT):
            nodes.track_name(name)
        self._seen = nodes.column(0, np.int64, keep_on_wipe=True)
        """The node's revision, when the columns below were last worked out."""
        self._build = nodes.column(None, object, keep_on_wipe=True)
        self._present, self._known, self._withheld = (nodes.column(keep_on_wipe=True) for _ in range(3))
        self._is_unread = nodes.column(False, np.bool_, keep_on_wipe=True)
        """Whether one of its schedulers has not shown it since the start."""
        self._may_be_short = nodes.column(False, np.bool_, keep_on_wipe=True)
        """Only these nodes are looked at one by one."""
        self._verdicts: dict[Build, Verdict] = {}
        self._counted = 0
        """How many nodes had a build when the verdicts were made."""

    def listed(self, scope: Scope, rows: Indexes) -> None:
        """Reports have said whether these devices are present. The counts are as fresh as that."""
        if len(rows):
            nodes = self._fleet.device_columns[scope].family.data[rows] >> 32
            times = self._fleet.tables[scope].listed_at.data[rows]
            np.maximum.at(self._fleet.listed_at[scope].data, nodes[nodes >= 0], times[nodes >= 0])

    # Builds and verdicts.

    def compare(self) -> Indexes:
        """Looks at the nodes that have changed. Returns the rows of the ports whose `expected_up` has changed."""
        fleet, rows = self._fleet, self._nodes.everything
        nodes, ports = fleet.subjects[Scope.NODE], list[int]()
        changed = np.flatnonzero(fleet.revision.data[rows] != self._seen.data[rows])
        if not len(changed) and self._counted == len(nodes):
            return changed
        changed = changed[np.argsort(self._seen.data[changed], kind="stable")[: self._at_once]]
        due = {row: node for row in changed.tolist() if isinstance(node := nodes.get(row), Node)}
        if self._look_at(list(due.values())) or self._counted != len(nodes):
            builds = self._build.data[rows].tolist()
            verdicts = verdicts_of(Counter(filter(None, builds)))
            differ = {one for one in {*verdicts, *self._verdicts} if verdicts.get(one) != self._verdicts.get(one)}
            if differ:
                due |= {node.row: node for node in fleet.nodes.values() if builds[node.row] in differ}
            fleet.undo.set_attributes(self, {"_verdicts": verdicts, "_counted": len(nodes)})
        for node in due.values():
            ports += self._take_verdict(node)
        self._seen.set(changed, fleet.revision.data[changed])
        return np.array(ports, np.intp)

    def _look_at(self, nodes: list[Node]) -> bool:
        """Returns whether any of them has another build than before."""
        rows, gpus = np.array([node.row for node in nodes], np.intp), [known_gpus(node) for node in nodes]
        builds, before = list(map(build_of, nodes, gpus)), self._build.data[rows].tolist()
        self._build.set(rows, builds)
        self._known.set(rows, [len(known) for known in gpus])
        self._present.set(rows, [sum(gpu.record.missing is None for gpu in known) for known in gpus])
        self._withheld.set(rows, list(map(_withheld, nodes, builds)))
        self._is_unread.set(rows, [node.offer is None and bool(node.record.schedulers) for node in nodes])
        return bool(builds != before)

    def _take_verdict(self, node: Node) -> list[int]:
        verdict, row = self._verdicts.get(self._build.data[node.row]), node.row
        may_be_short = bool(verdict or node.record.baselines or node.notes.keys() & _NOTED)
        if may_be_short != self._may_be_short.data[row]:
            self._may_be_short.set(row, may_be_short)
        down = set(verdict.down_ports if verdict else ())
        # A port that was found down stays so, whatever becomes of the other nodes.
        down.update(active.finding.subject for active in node.findings.values() if active.reads("down"))
        column = self._fleet.device_columns[Scope.PORT].expected_up
        changed = [port.row for name, port in node.ports.items() if (name in down) != column.data[port.row]]
        if changed:
            column.set(np.array(changed), ~column.data[changed])
        return changed

    # Signals.

    def write(self, now: float) -> None:
        rows, series = self._nodes.everything, self._nodes.series
        gpus_at, ports_at = (self._fleet.listed_at[scope].data[rows] for scope in (Scope.GPU, Scope.PORT))
        present, known = self._present.data[rows], self._known.data[rows]
        from_site = series[_EXPECTED].signal.from_site
        wanted = series[_EXPECTED].current(rows, now) if from_site else np.full(len(known), np.nan)
        expected, (absent, offered, ports) = known.copy(), np.zeros((3, len(known)))
        unread = self._is_unread.data[rows] | (self._fleet.revision.data[rows] != self._seen.data[rows])
        for row in np.flatnonzero((self._may_be_short.data[rows] | (wanted > known)) & (known >= 0) & ~unread).tolist():
            node, build = self._fleet.subjects[Scope.NODE][row], self._build.data[row]
            assert isinstance(node, Node)
            verdict, open_for = self._verdicts.get(build, Verdict()), shortfalls_in(node.findings.values())
            expected[row], absent[row], offered[row] = self._gpus(node, build, verdict, wanted[row], open_for)
            ports[row] = self._ports(node, verdict, open_for)
        self._set(_COUNT, present, gpus_at)
        if any_of(unread):
            gpus_at, ports_at = np.where(unread, -np.inf, gpus_at), np.where(unread, -np.inf, ports_at)
        # The device plug-in also withholds a GPU that is gone. Other signals tell of that one.
        withheld = self._withheld.data[rows] * (expected == present)
        for name, values in ((_EXPECTED, expected), (_GPUS_ABSENT, absent), (_OFFERED, offered), (_WITHHELD, withheld)):
            self._set(name, values, gpus_at)
        self._set(_PORTS_ABSENT, ports, ports_at)
        if _PORTS_UP in series:
            self._set(_PORTS_UP, self._ports_up(now), self._fleet.listed_at[Scope.PORT].data[rows])

    def _set(self, name: str, values: Floats, stamps: Floats) -> None:
        if not is_measured((series := self._nodes.series[name]).signal):
            series.set(self._nodes.everything, values, np.where(values == values, stamps, -np.inf))

    def _ports_up(self, now: float) -> Floats:
        """It is unknown for a node that lists a port without its state."""
        table, columns = self._fleet.tables[Scope.PORT], self._fleet.device_columns[Scope.PORT]
        nodes, up = columns.family.data[table.everything] >> 32, table.series["up"].current(table.everything, now)
        counted = (nodes >= 0) & ~columns.absent.data[table.everything]
        return np.bincount(nodes[counted], up[counted], self._nodes.size).astype(np.float64)

    def _gpus(
        self, node: Node, build: Build, verdict: Verdict, wanted: float, open_for: set[Scope]
    ) -> tuple[int, int, float]:
        """The values of `gpu_count_expected`, `gpus_absent` and `offers_absent_gpu`."""
        offer = node.offer or GpuOffer()
        is_open = Scope.GPU in open_for
        claims = [(0, "")]
        if wanted == wanted:
            claims.append((int(wanted), f"the site's signal {_EXPECTED} says so"))
        elif verdict.usual_gpus and not offer.is_configured:
            claims.append((verdict.usual_gpus, f"{verdict.gpu_peers} similar nodes have {verdict.usual_gpus}"))
        if verdict.claim_is_believed or (is_open and build.gpus < build.claimed):
            by = f"its label {offer.label}" if offer.capacity != build.claimed else f"its scheduler, {offer.scheduler},"
            doubt = "" if build.seems_complete else "; or its source is set to list only some"
            claims.append((build.claimed, f"{by} says {build.claimed}{doubt}"))
        expected, why = max(reversed(claims), key=lambda claim: claim[0])
        is_set = offer.is_configured or wanted == wanted or offer.for_vms
        expected, why = self._lasting(node, Scope.GPU, build.gpus, expected, why, is_open and not is_set)

        # A GPU that only an event or a mark names has its own finding. Without one, a release has had it forgotten.
        named = {one.subject for one in node.findings.values() if one.finding.action.out and not one.finding.dry_run}
        unlisted = [gpu for gpu in node.gpus if not gpu.record.listed]
        expected = max(expected - sum(_was_forgotten(gpu) and gpu not in named for gpu in unlisted), build.gpus)
        absent = max(expected - build.gpus - sum(gpu in named for gpu in unlisted), 0)

        is_handed_out = absent > 0 and offer.capacity <= build.claimed and offer.allocatable > build.gpus
        was_offered = any(one.reads(_OFFERED) and one.finding.action.out for one in node.findings.values())
        if was_offered and absent and offer.withheld is not None and not offer.allocatable:
            # The device plug-in is down, so what it would hand out is not known.
            return expected, absent, np.nan
        offered = is_handed_out and (was_offered or _is_certain(build, verdict, offer))
        why = f"{offer.scheduler} would hand out {offer.allocatable}" if offered else why
        _note(node, _OFFERED, why if offered else "")
        _note(node, _GPUS_ABSENT, why if absent and not offered else "")
        return expected, absent, offered

    def _ports(self, node: Node, verdict: Verdict, open_for: set[Scope]) -> int:
        count, names = len(node.ports), verdict.absent_ports
        why = f"similar nodes have {', '.join(names)} up"
        expected, why = self._lasting(node, Scope.PORT, count, count + len(names), why, Scope.PORT in open_for)
        _note(node, _PORTS_ABSENT, why if expected > count else "")
        return expected - count

    def _lasting(self, node: Node, scope: Scope, count: int, expected: int, why: str, keep: bool) -> tuple[int, str]:
        """Applies the stored number, and updates it. With `keep`, the expected number cannot fall."""
        stored = node.record.baselines.get(scope.value, Baseline())
        if stored.accepted and count <= (stored.best or 0):
            return count, ""
        if keep and not stored.accepted and (stored.best or 0) > expected:
            expected, why = int(stored.best or 0), _STILL_EXPECTED
        _set_baseline(self._fleet, node, scope, Baseline(expected) if keep and expected > count else None)
        return max(expected, count), why


def _is_certain(build: Build, verdict: Verdict, offer: GpuOffer) -> bool:
    """Whether a GPU is surely absent, so that it is not the source that leaves it out."""
    (full, same), lists_most = verdict.claim_peers, 2 * build.gpus > build.claimed
    if not verdict.claim_is_believed or not build.seems_complete:
        return False
    # A script or an exporter may not show slices or partitions, which can make a count such as 10 out of 8 GPUs.
    counts_gpus = offer.are_whole and (build.by_agent or build.claimed.bit_count() == 1)
    return full >= same or (same == 1 and lists_most and counts_gpus)


def _withheld(node: Node, build: Build) -> float:
    offer = node.offer or GpuOffer()
    return np.nan if offer.withheld is None or offer.for_vms else offer.withheld * (build.gpus >= build.claimed)


def _was_forgotten(gpu: GpuSubject) -> bool:
    """An event gives no model, so a report has listed this GPU once."""
    return gpu.record.identity.model is not None


def _note(node: Node, signal: str, text: str) -> None:
    if text:
        node.notes[signal] = text
    else:
        node.notes.pop(signal, None)
