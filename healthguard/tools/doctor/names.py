"""Whether the agent, the exporters and the schedulers mean the same nodes and GPUs by their names."""

import ipaddress
import re
from collections.abc import Iterator
from itertools import combinations

from healthguard.core.fleet.subjects import Node
from healthguard.model.checkup import DoctorProblem, Level
from healthguard.model.hosts import normal, short
from healthguard.model.report import Gpu, normal_pci
from healthguard.tools.doctor.collect import Heard
from healthguard.tools.doctor.snapshot import FleetSnapshot

_POD = re.compile(r"[0-9a-f]{12}|.*(exporter|dcgm|healthguard).*-[a-z0-9]{5}")
_INTERFACE = re.compile(r"[-_](ib|eth|mgmt|bmc|hsn)\d*$")
_FROM_SOURCE = {
    "exporter": "set NODE_NAME in the exporter's environment, or `node_from: target` with the nodes' names as targets",
    "prometheus": "set NODE_NAME in the exporter's environment, or `node_label` to a label that holds the node's name",
}


class _Grouped:
    """Like troubles become one, with a list of nodes."""

    def __init__(self) -> None:
        self._groups: dict[tuple[Level, str, str, str], tuple[set[str], dict[str, None]]] = {}

    def add(self, severity: Level, check: str, summary: str, fix: str, node: str, detail: str = "") -> None:
        nodes, details = self._groups.setdefault((severity, check, summary, fix), (set(), {}))
        nodes.add(node)
        details.update({detail: None} if detail else {})

    def troubles(self) -> list[DoctorProblem]:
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
    """Without domain, interface suffix, punctuation and leading zeros. `ip-10-0-0-7` gives what its address does."""
    stem = _INTERFACE.sub("", short(normal(name))).removeprefix("ip-")
    return " ".join(part.lstrip("0") or "0" for part in re.findall(r"\d+|[a-z]+", stem))


def _uuids(heard: list[Heard]) -> set[str]:
    return {gpu.uuid for one in heard for gpu in one.report.gpus or () if gpu.uuid}


class _Guesser:
    """Finds the node that an unmatched name likely means."""

    def __init__(self, picture: FleetSnapshot) -> None:
        self._picture = picture
        self._by_clue: dict[str, list[Node]] = {}
        for node in picture.fleet.nodes.values():
            views = picture.views.get(node.key, {}).values()
            names = {node.name, *(view.labels.get("kubernetes.io/hostname", node.name) for view in views)}
            for clue in {*map(_loose, names if views else ()), *_uuids(picture.heard.get(node, []))}:
                self._by_clue.setdefault(clue, []).append(node)

    def guess(self, node: Node) -> tuple[Node, str] | None:
        for uuid in sorted(_uuids(self._picture.heard[node])):
            if others := [other for other in self._by_clue[uuid] if other is not node]:
                return max(others, key=lambda other: bool(other.record.schedulers)), "the same GPUs"
        alike = self._by_clue.get(_loose(node.name), [])
        return (alike[0], "a like name") if len(alike) == 1 else None


def _fix(source: str) -> str:
    usual = "start the agent with --node, or post reports, under the scheduler's name for the node"
    return _FROM_SOURCE.get(source.partition("-")[0], usual)


def _strangers(picture: FleetSnapshot, found: _Grouped) -> set[Node]:
    """The names that lead to no managed node. Returns the nodes that they likely mean."""
    survey, guesser, meant = picture.survey, _Guesser(picture), set[Node]()
    all_read = bool(survey.views) and survey.views.keys() == picture.config.schedulers.keys()
    unmanaged = {normal(view.name) for views in survey.views.values() for view in views}
    for node, heard in picture.heard.items():
        if node.record.schedulers:
            continue
        guess, name = guesser.guess(node), normal(node.name)
        odd = "addresses" if _is_address(name) else "pods' or containers' names" if _POD.fullmatch(name) else ""
        for source in dict.fromkeys(one.source for one in heard):
            detail = f"{node.name} is likely {guess[0].name} ({guess[1]})" if guess else ""
            if all_read and name in unmanaged:
                summary = f"{source} reports nodes that their scheduler does not let healthguard manage"
                fix = "if they should be guarded, widen the scheduler's `match`, or have it offer their GPUs"
                if node.gpus:
                    found.add(Level.NOTE, "names.unmanaged", summary, fix, node.name)
            elif all_read and (node.gpus or guess or odd):
                if len(picture.fleet.alike(name)) > 1:
                    detail = f"{node.name} fits several of the schedulers' nodes"
                summary = f"{source} gives {odd or 'names'} that no scheduler has: a fault there takes no node out"
                level = Level.ERROR if detail or (odd and node.gpus) else Level.WARNING
                found.add(level, "names.unmatched", summary, _fix(source), node.name, detail)
                meant.update(guess[:1] if guess else ())
            elif guess and guess[1] == "the same GPUs":
                summary = "the same GPUs are reported under two node names"
                pair = " and ".join(sorted((node.name, guess[0].name)))
                found.add(Level.WARNING, "names.twice", summary, "give every source the same name", node.name, pair)
            elif odd:
                found.add(Level.WARNING, "names.odd", f"{source} gives {odd} as nodes' names", _fix(source), node.name)
    return meant


def _silent(picture: FleetSnapshot, meant: set[Node], found: _Grouped) -> None:
    survey = picture.survey
    if not survey.heard and not survey.merged:
        return
    for node in picture.silent:
        if node.record.schedulers and node not in meant:
            fix = "run an exporter or the agent on them, and check the sources' `targets` and `selector`"
            if survey.controller is None:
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


def gpus_by_source(heard: list[Heard]) -> dict[str, list[Gpu]]:
    """A node can have several exporters, each for some of its GPUs."""
    found: dict[str, dict[object, Gpu]] = {}
    for source, report in sorted(heard, key=lambda one: one.source):
        for gpu in report.gpus or ():
            found.setdefault(source, {})[gpu.uuid or gpu.pci or gpu.index] = gpu
    return {source: list(gpus.values()) for source, gpus in found.items()}


def _gpus(picture: FleetSnapshot, node: Node, found: _Grouped) -> None:
    by_source = gpus_by_source(picture.heard[node])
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
    for scheduler, view in picture.views.get(node.key, {}).items():
        if view.gpus is not None and view.gpus != len(most):
            summary = f"{scheduler} offers {view.gpus} GPUs where telemetry shows {len(most)}"
            sharing = picture.config.schedulers[scheduler].wording.gpu_sharing
            shared = view.gpus > len(most) and view.gpus % len(most) == 0 and bool(sharing)
            fix = "look for a lost GPU, a wrong Gres, or an exporter that is limited to some devices"
            fix = f"none with {f'{sharing} or ' * shared}MIG; otherwise {fix}"
            found.add(Level.NOTE if shared else Level.WARNING, "gpus.count", summary, fix, node.name)


def check_names(picture: FleetSnapshot) -> list[DoctorProblem]:
    found = _Grouped()
    _silent(picture, _strangers(picture, found), found)
    for node, heard in picture.heard.items():
        _gpus(picture, node, found)
        for source, report in heard:
            if report.node != node.name:
                summary = f"{source} spells names with another case or domain, and they are matched all the same"
                detail = f"{report.node} is {node.name}"
                found.add(Level.NOTE, "names.spelling", summary, "none is needed", node.name, detail)
    troubles = found.troubles()
    for name in picture.survey.views:
        if not any(name in node.record.schedulers for node in picture.fleet.nodes.values()):
            fix = "have it offer the GPUs (the device plugin, or Gres), or name the nodes with `match`"
            troubles.append(DoctorProblem(Level.ERROR, "scheduler.empty", f"{name}: it has no node to manage", fix))
    return troubles
