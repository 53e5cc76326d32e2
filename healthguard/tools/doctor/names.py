"""Whether the agent, the exporters and the schedulers mean the same nodes and GPUs by their names."""

import ipaddress
import re
from collections.abc import Iterator
from itertools import combinations

from healthguard.core.queries.offline import SubjectCopy
from healthguard.model.checkup import DoctorProblem, Level
from healthguard.model.hosts import normal, short
from healthguard.model.report import Gpu, normal_pci
from healthguard.model.signals import Scope
from healthguard.tools.doctor.collect import SourceReport
from healthguard.tools.doctor.snapshot import FleetSnapshot

_POD = re.compile(r"[0-9a-f]{12}|.*(exporter|dcgm|healthguard).*-[a-z0-9]{5}")
_INTERFACE = re.compile(r"[-_](ib|eth|mgmt|bmc|hsn)\d*$")
_NAMING_ADVICE = "start the agent with --node, or post reports, under the scheduler's name for the node"


class _ProblemGroups:
    """Merges problems that differ only in their node into one problem with a list of nodes."""

    def __init__(self) -> None:
        self._groups: dict[tuple[Level, str, str, str], tuple[set[str], dict[str, None]]] = {}

    def add(self, severity: Level, check: str, summary: str, fix: str, node: str, detail: str = "") -> None:
        nodes, details = self._groups.setdefault((severity, check, summary, fix), (set(), {}))
        nodes.add(node)
        details.update({detail: None} if detail else {})

    def problems(self) -> list[DoctorProblem]:
        groups = self._groups.items()
        return [
            DoctorProblem(*key, tuple(sorted(nodes)), details=tuple(sorted(details)))
            for key, (nodes, details) in groups
        ]


def _is_address(name: str) -> bool:
    try:
        return bool(ipaddress.ip_address(name))
    except ValueError:
        return False


def _loose(name: str) -> str:
    """The name without domain, interface suffix, punctuation and leading zeros. `ip-10-0-0-7` equals `10.0.0.7`."""
    stem = _INTERFACE.sub("", short(normal(name))).removeprefix("ip-")
    return " ".join(part.lstrip("0") or "0" for part in re.findall(r"\d+|[a-z]+", stem))


def _uuids(heard: list[SourceReport]) -> set[str]:
    return {gpu.uuid for one in heard for gpu in one.report.gpus or () if gpu.uuid}


class _Guesser:
    """Finds the node that an unmatched name likely means."""

    def __init__(self, snapshot: FleetSnapshot) -> None:
        self._snapshot = snapshot
        self._by_clue: dict[str, list[SubjectCopy]] = {}
        for node in snapshot.subjects[Scope.NODE]:
            views = snapshot.views[node].values()
            names = {node.name, *(view.labels.get("kubernetes.io/hostname", node.name) for view in views)}
            for clue in {*map(_loose, names if views else ()), *_uuids(snapshot.heard.get(node, []))}:
                self._by_clue.setdefault(clue, []).append(node)

    def guess(self, node: SubjectCopy) -> tuple[SubjectCopy, str] | None:
        for uuid in sorted(_uuids(self._snapshot.heard[node])):
            if others := [other for other in self._by_clue[uuid] if other is not node]:
                return max(others, key=lambda other: bool(other.schedulers)), "the same GPUs"
        alike = self._by_clue.get(_loose(node.name), [])
        return (alike[0], "a like name") if len(alike) == 1 else None


def _unmatched_names(snapshot: FleetSnapshot, found: _ProblemGroups) -> set[SubjectCopy]:
    """Adds a problem for each name that matches no managed node. Returns the nodes that those names likely mean."""
    collected, guesser, meant = snapshot.collected, _Guesser(snapshot), set[SubjectCopy]()
    all_read = bool(collected.views) and collected.views.keys() == snapshot.config.schedulers.keys()
    unmanaged = {normal(view.name) for views in collected.views.values() for view in views}
    for node, heard in snapshot.heard.items():
        if node.schedulers:
            continue
        guess, name = guesser.guess(node), normal(node.name)
        odd = "addresses" if _is_address(name) else "pods' or containers' names" if _POD.fullmatch(name) else ""
        for source in dict.fromkeys(one.source for one in heard):
            advice = collected.naming_advice.get(source) or _NAMING_ADVICE
            detail = f"{node.name} is likely {guess[0].name} ({guess[1]})" if guess else ""
            if all_read and name in unmanaged:
                summary = f"{source} reports nodes that their scheduler does not let healthguard manage"
                fix = "if they should be guarded, widen the scheduler's `match`, or have it offer their GPUs"
                if node.gpus:
                    found.add(Level.NOTE, "names.unmanaged", summary, fix, node.name)
            elif all_read and (node.gpus or guess or odd):
                if snapshot.queries.offline.count_alike(name) > 1:
                    detail = f"{node.name} fits several of the schedulers' nodes"
                summary = f"{source} gives {odd or 'names'} that no scheduler has: a fault there takes no node out"
                level = Level.ERROR if detail or (odd and node.gpus) else Level.WARNING
                found.add(level, "names.unmatched", summary, advice, node.name, detail)
                meant.update(guess[:1] if guess else ())
            elif guess and guess[1] == "the same GPUs":
                summary = "the same GPUs are reported under two node names"
                pair = " and ".join(sorted((node.name, guess[0].name)))
                found.add(Level.WARNING, "names.twice", summary, "give every source the same name", node.name, pair)
            elif odd:
                found.add(Level.WARNING, "names.odd", f"{source} gives {odd} as nodes' names", advice, node.name)
    return meant


def _silent(snapshot: FleetSnapshot, meant: set[SubjectCopy], found: _ProblemGroups) -> None:
    collected = snapshot.collected
    if not collected.heard and not collected.merged:
        return
    for node in snapshot.silent:
        if node.schedulers and node not in meant:
            fix = "run an exporter or the agent on them, and check the sources' `targets` and `selector`"
            if collected.controller is None:
                fix += "; agents are seen only through a running controller"
            found.add(Level.WARNING, "names.silent", "a scheduler's GPU nodes have no GPU telemetry", fix, node.name)


def same_gpus(ours: list[Gpu], theirs: list[Gpu]) -> Iterator[tuple[Gpu, Gpu]]:
    """Pairs by UUID, else by PCI address, else by index."""
    left = list(theirs)
    for gpu in ours:
        for key in (_uuid, _pci, _index):
            twins = [other for other in left if key(gpu) is not None and key(other) == key(gpu)]
            if twins:
                left.remove(twins[0])
                yield gpu, twins[0]
                break


def _uuid(gpu: Gpu) -> str | None:
    return gpu.uuid


def _pci(gpu: Gpu) -> str | None:
    return gpu.pci and normal_pci(gpu.pci)


def _index(gpu: Gpu) -> int | None:
    return gpu.index


def gpus_by_source(heard: list[SourceReport]) -> dict[str, list[Gpu]]:
    """A node can have several exporters, each for some of its GPUs."""
    found: dict[str, dict[object, Gpu]] = {}
    for source, report in sorted(heard, key=lambda one: one.source):
        for gpu in report.gpus or ():
            found.setdefault(source, {})[gpu.uuid or gpu.pci or gpu.index] = gpu
    return {source: list(gpus.values()) for source, gpus in found.items()}


def _gpus(snapshot: FleetSnapshot, node: SubjectCopy, found: _ProblemGroups) -> None:
    by_source = gpus_by_source(snapshot.heard[node])
    for (one, ours), (other, theirs) in combinations(by_source.items(), 2):
        if len(ours) != len(theirs):
            summary = f"{one} lists {len(ours)} GPUs where {other} lists {len(theirs)}"
            fix = "see whether one of them is limited to some devices, or a GPU is lost"
            found.add(Level.WARNING, "gpus.count", summary, fix, node.name)
        for gpu, twin in same_gpus(ours, theirs):
            for word, key in (("UUIDs", _uuid), ("PCI addresses", _pci), ("indexes", _index)):
                if None not in (key(gpu), key(twin)) and key(gpu) != key(twin):
                    summary = f"{one} and {other} give one GPU different {word}"
                    fix = "make sure that both read this node and see all its GPUs; restart the one that is out of date"
                    detail = f"{node.name}: {key(gpu)} against {key(twin)}"
                    found.add(Level.WARNING, "gpus.identity", summary, fix, node.name, detail)
    most = max(by_source.values(), key=len, default=[])
    if not most or any(gpu.mig is not None for gpus in by_source.values() for gpu in gpus):
        return
    for scheduler, view in snapshot.views[node].items():
        offered = view.whole_gpus or view.gpus
        if offered is None or offered == len(most) or view.gpus_sliced:
            continue
        summary = f"{scheduler} offers {offered} GPUs where telemetry shows {len(most)}"
        sharing = snapshot.config.schedulers[scheduler].wording.gpu_sharing
        fix, level = "look for a lost GPU, or an exporter that is limited to some devices", Level.WARNING
        if not sharing:
            fix += ", or correct the node's Gres"
        elif not offered:
            fix, level = "none with DRA or VMs; otherwise see whether the device plug-in runs", Level.NOTE
        elif view.whole_gpus is None and offered % len(most) == 0:
            fix, level = f"none with {sharing} or MIG; otherwise {fix}", Level.NOTE
        found.add(level, "gpus.count", summary, fix, node.name)


def check_names(snapshot: FleetSnapshot) -> list[DoctorProblem]:
    found = _ProblemGroups()
    _silent(snapshot, _unmatched_names(snapshot, found), found)
    for node, heard in snapshot.heard.items():
        _gpus(snapshot, node, found)
        for source, report in heard:
            if report.node != node.name:
                summary = f"{source} spells names with another case or domain, and they are matched all the same"
                detail = f"{report.node} is {node.name}"
                found.add(Level.NOTE, "names.spelling", summary, "none is needed", node.name, detail)
    problems = found.problems()
    for name in snapshot.collected.views:
        if not any(name in node.schedulers for node in snapshot.subjects[Scope.NODE]):
            fix = "have it offer the GPUs (the device plugin, or Gres), or name the nodes with `match`"
            problems.append(DoctorProblem(Level.ERROR, "scheduler.empty", f"{name}: it has no node to manage", fix))
    return problems
