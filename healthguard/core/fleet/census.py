"""Compares the nodes' hardware with each other, to say what each one should have.

Nodes with equal hardware share one `Build`, so the work follows the number of builds and not of nodes. A build is made
from stored records, not from fresh values. So neither a restart nor a silent node changes what is usual.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from healthguard.core.fleet.boots import AGENT
from healthguard.core.fleet.offers import GpuOffer
from healthguard.core.fleet.subjects import GpuSubject, Node
from healthguard.model.signals import Scope

MIN_PEERS = 3
"""How many similar nodes must have something, so that one node without it is blamed."""
_RARER_SIZES = (3, 6, 10, 12)
"""Some servers are built with this many GPUs. Most have a power of two."""
_PEERS_FOR_RARER_SIZE = 100
"""The same as `MIN_PEERS`, for each of several nodes with such a number. They are likely to be built so."""
_MIN_SHARES = 2
"""A GPU that is shared counts as at least this many units of its scheduler."""

PortKey = tuple[str, str | None, str | None]
"""A port's name, model and link layer."""


class _Kind(NamedTuple):
    """Nodes of one kind are called similar."""

    models: frozenset[str]
    instance_type: str


_ANY_MODEL = frozenset[str]()
"""The models of a node that lists none. It is compared with nodes of any model."""


class Build(Struct, frozen=True, kw_only=True, cache_hash=True):
    kind: _Kind
    gpus: int
    """The missing ones too."""
    is_comparable: bool
    """False if its sources are not expected to list all its GPUs."""
    by_agent: bool
    """The agent lists every GPU that the driver has. An exporter or a script can be set to list only some."""
    claimed: int
    """How many GPUs its scheduler or its labels say that it has. 0 if they do not say."""
    ports_up: frozenset[PortKey]
    """The ports that have ever been up."""
    ports_never_up: frozenset[PortKey]
    port_names: frozenset[str]
    """Also those of the ports whose state is not known."""

    @property
    def lists_most(self) -> bool:
        return _is_most(self.gpus, self.claimed)

    @property
    def seems_complete(self) -> bool:
        """Whether its source is unlikely to be set to list only some GPUs."""
        return self.by_agent or self.lists_most


class CensusResult(NamedTuple):
    """What the other nodes say about one build."""

    claim_is_believed: bool = False
    """Whether it has fewer GPUs than is claimed, and an incomplete source does not explain that."""
    complete_nodes: int = 0
    """Of the nodes with the same models and claim, how many list all GPUs."""
    equally_short_nodes: int = 0
    """How many of them list as few as this build. Its own nodes count too."""
    usual_gpus: int = 0
    """The larger number that similar nodes have. 0 if they give no reason to expect more."""
    usual_nodes: int = 0
    """How many similar nodes have `usual_gpus`."""
    down_ports: frozenset[str] = frozenset()
    absent_ports: tuple[str, ...] = ()


def known_gpus(node: Node) -> list[GpuSubject]:
    """The GPUs that are there or `missing`. One that was listed only in a grace period is neither, once it is gone."""
    lists = [one.rows for (scope, _), one in node.device_lists.items() if scope is Scope.GPU]
    return [
        gpu for gpu in node.gpus if gpu.record.listed and (gpu.record.sources or any(gpu.row in one for one in lists))
    ]


def build_of(node: Node, gpus: list[GpuSubject]) -> Build:
    offer = node.offer or GpuOffer()
    by_agent = (Scope.GPU, AGENT) in node.device_lists or any(AGENT in gpu.record.sources for gpu in gpus)
    is_sliced = any(gpu.record.slices is not None for gpu in gpus)
    # If nothing says whether the GPUs are shared, twice as many units as GPUs are taken for shares.
    capacity = offer.capacity if offer.are_whole or offer.capacity < _MIN_SHARES * len(gpus) else 0
    ports: dict[float | None, list[PortKey]] = defaultdict(list)
    """By the best value of `up` that a port has had. None if that is not known."""
    for port in node.record.ports:
        baseline = port.baselines.get("down")
        ports[baseline.best if baseline else None].append((port.name, port.model, port.link_layer))
    return _shared(
        Build(
            kind=_Kind(frozenset(model for gpu in gpus if (model := gpu.record.identity.model)), offer.instance_type),
            gpus=len(gpus),
            # An exporter can be set to list only slices, and then leaves out a GPU that has none.
            is_comparable=not offer.for_vms and (by_agent or not (is_sliced or offer.has_mig)),
            by_agent=by_agent,
            claimed=0 if is_sliced else max(capacity, offer.labelled),
            ports_up=frozenset(ports[1]),
            ports_never_up=frozenset(ports[0]),
            port_names=frozenset(node.ports),
        )
    )


@lru_cache(1024)
def _shared(build: Build) -> Build:
    """Gives one object for all equal builds, to save memory."""
    return build


def take_census(nodes: Mapping[Build, int]) -> dict[Build, CensusResult]:
    """`nodes` says how many nodes have each build. A build that lacks nothing is left out."""
    results = {build: result for peers in _port_groups(nodes) for build, result in _compare_ports(peers).items()}
    comparable = {build: count for build, count in nodes.items() if build.is_comparable}
    # Each counter says how many nodes list each number of GPUs.
    by_claim = defaultdict[tuple[int, frozenset[str]], Counter[int]](Counter)
    by_kind = defaultdict[_Kind, Counter[int]](Counter)
    for build, count in comparable.items():
        for models in {build.kind.models, _ANY_MODEL}:
            by_claim[build.claimed, models][build.gpus] += count
        by_kind[build.kind][build.gpus] += count
    for build in comparable:
        result = results.get(build, CensusResult())
        if build.gpus < build.claimed:
            result = _with_claim(result, build, by_claim[build.claimed, build.kind.models])
        result = _with_usual_gpus(result, build.gpus, by_kind[build.kind])
        if result != CensusResult():
            results[build] = result
    return results


def is_power_of_two(number: int) -> bool:
    return number.bit_count() == 1


def _is_rare(these: int, others: int) -> bool:
    """The more nodes lack the same thing, the likelier it is by design. So 1 needs 3 others, and 10 need 300."""
    return others >= MIN_PEERS * max(these, 1) ** 2


# GPUs.


def _with_claim(result: CensusResult, build: Build, sizes: Counter[int]) -> CensusResult:
    """If many nodes list equally few GPUs, their source may be set to list only those."""
    complete = sum(count for size, count in sizes.items() if size >= build.claimed)
    short = sizes[build.gpus]
    is_believed = short < MIN_PEERS or _is_rare(short, complete) or (build.seems_complete and complete > 0)
    return result._replace(claim_is_believed=is_believed, complete_nodes=complete, equally_short_nodes=short)


def _with_usual_gpus(result: CensusResult, gpus: int, sizes: Counter[int]) -> CensusResult:
    """A node with half the GPUs, or with a number that servers are often built with, is taken for a smaller server."""
    larger = [(count, size) for size, count in sizes.items() if size > gpus and _is_most(gpus, size)]
    if not larger or is_power_of_two(gpus):
        return result
    usual_nodes, usual_gpus = max(larger)
    short = sizes[gpus]
    peers_for_each = _PEERS_FOR_RARER_SIZE if gpus in _RARER_SIZES and short > 1 else MIN_PEERS
    if usual_nodes < short * peers_for_each:
        return result
    return result._replace(usual_gpus=usual_gpus, usual_nodes=usual_nodes)


def _is_most(part: int, whole: int) -> bool:
    return 2 * part > whole


# Ports.


def _port_groups(nodes: Mapping[Build, int]) -> Iterable[Mapping[Build, int]]:
    """The builds whose ports are compared with each other: those of one kind and one number of GPUs."""
    groups = defaultdict[tuple[_Kind, int], dict[Build, int]](dict)
    fleet_has_gpus = any(build.gpus for build in nodes)
    for build, count in nodes.items():
        # Beside GPU nodes, those without any are storage, login and CPU nodes. Nothing shows that they are alike.
        is_other_node = fleet_has_gpus and not (build.gpus or build.claimed)
        if (build.ports_up or build.ports_never_up) and not is_other_node:
            groups[build.kind, build.gpus][build] = count
    return groups.values()


def _compare_ports(nodes: Mapping[Build, int]) -> dict[Build, CensusResult]:
    total = sum(nodes.values())
    up, never_up = Counter[PortKey](), Counter[PortKey]()
    for build, count in nodes.items():
        up.update(dict.fromkeys(build.ports_up, count))
        never_up.update(dict.fromkeys(build.ports_never_up, count))
    usual = {key[0] for key, count in up.items() if _is_rare(total - count, count)}
    results = {}
    for build in nodes:
        down = frozenset(key[0] for key in build.ports_never_up if _is_rare(never_up[key], up[key]))
        # A node without most of the usual ports is of another design.
        absent = usual - build.port_names if _is_most(len(usual & build.port_names), len(usual)) else set()
        # Ports that are up only here replace the others: the node is cabled or numbered in another way.
        up_only_here = sum(key[0] not in usual and _is_rare(up[key], total - up[key]) for key in build.ports_up)
        if len(down) + len(absent) > up_only_here:
            results[build] = CensusResult(down_ports=down, absent_ports=tuple(sorted(absent)))
    return results
