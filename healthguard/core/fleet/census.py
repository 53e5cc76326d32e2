"""Compares the nodes' hardware with each other, to say what each one should have.

Nodes with equal hardware share one `Build`, so the work follows the number of builds and not of nodes. A build is made
from stored records, not from fresh values. So neither a restart nor a silent node changes what is usual.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from healthguard.core.fleet.boots import AGENT
from healthguard.core.fleet.offers import GpuOffer
from healthguard.core.fleet.subjects import GpuSubject, Node
from healthguard.model.signals import Scope

MIN_PEERS = 3
_RARER_SIZES = (3, 6, 10, 12)
"""Some servers are built with this many GPUs. Most have a power of two."""

PortKey = tuple[str, str | None, str | None]
"""A port's name, model and link layer."""
_Kind = tuple[frozenset[str], str]
"""A node's GPU models, and its instance type."""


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
    def seems_complete(self) -> bool:
        return self.by_agent or 2 * self.gpus > self.claimed


class Verdict(NamedTuple):
    """What the other nodes say about one build."""

    claim_is_believed: bool = False
    """Whether it has fewer GPUs than is claimed, and an incomplete source does not explain that."""
    claim_peers: tuple[int, int] = (0, 0)
    """Of the nodes with the same models and claim: how many list all GPUs, and how many list as few as this one."""
    usual_gpus: int = 0
    gpu_peers: int = 0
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
    capacity = offer.capacity if offer.are_whole or offer.capacity < 2 * len(gpus) else 0
    states: dict[float | None, list[PortKey]] = defaultdict(list)
    for port in node.record.ports:
        baseline = port.baselines.get("down")
        states[baseline.best if baseline else None].append((port.name, port.model, port.link_layer))
    return _shared(
        Build(
            kind=(frozenset(model for gpu in gpus if (model := gpu.record.identity.model)), offer.instance_type),
            gpus=len(gpus),
            # An exporter can be set to list only slices, and then leaves out a GPU that has none.
            is_comparable=not offer.for_vms and (by_agent or not (is_sliced or offer.has_mig)),
            by_agent=by_agent,
            claimed=0 if is_sliced else max(capacity, offer.labelled),
            ports_up=frozenset(states[1]),
            ports_never_up=frozenset(states[0]),
            port_names=frozenset(node.ports),
        )
    )


@lru_cache(1024)
def _shared(build: Build) -> Build:
    return build


def verdicts_of(nodes: Mapping[Build, int]) -> dict[Build, Verdict]:
    """`nodes` says how many nodes have each build. A build that lacks nothing is left out."""
    by_claim = defaultdict[tuple[int, frozenset[str]], Counter[int]](Counter)
    by_kind = defaultdict[_Kind, Counter[int]](Counter)
    ports = defaultdict[tuple[_Kind, int], dict[Build, int]](dict)
    sees_gpus = any(build.gpus for build in nodes)
    for build, count in nodes.items():
        if build.is_comparable:
            # A node that lists no model is compared with nodes of any model.
            for models in {build.kind[0], frozenset[str]()}:
                by_claim[build.claimed, models][build.gpus] += count
            by_kind[build.kind][build.gpus] += count
        # Beside GPU nodes, those without any are storage, login and CPU nodes. Nothing shows that they are alike.
        if (build.ports_up or build.ports_never_up) and (build.gpus or build.claimed or not sees_gpus):
            ports[build.kind, build.gpus][build] = count
    verdicts = {build: verdict for peers in ports.values() for build, verdict in _port_verdicts(peers).items()}
    for build in (build for build in nodes if build.is_comparable):
        verdict = verdicts.get(build, Verdict())
        if build.gpus < build.claimed:
            verdict = _with_claim(verdict, build, by_claim[build.claimed, build.kind[0]])
        if (verdict := _with_usual_gpus(verdict, build.gpus, by_kind[build.kind])) != Verdict():
            verdicts[build] = verdict
    return verdicts


def _is_rare(these: int, others: int) -> bool:
    """The more nodes lack the same thing, the likelier it is by design. So 1 needs 3 others, and 10 need 300."""
    return others >= MIN_PEERS * max(these, 1) ** 2


def _with_claim(verdict: Verdict, build: Build, sizes: Counter[int]) -> Verdict:
    full, same = sum(count for size, count in sizes.items() if size >= build.claimed), sizes[build.gpus]
    is_believed = same < MIN_PEERS or _is_rare(same, full) or (build.seems_complete and full > 0)
    return verdict._replace(claim_is_believed=is_believed, claim_peers=(full, same))


def _with_usual_gpus(verdict: Verdict, gpus: int, sizes: Counter[int]) -> Verdict:
    """A node with half the GPUs, or with a number that servers are often built with, is taken for a smaller server."""
    larger = [(count, size) for size, count in sizes.items() if gpus < size < 2 * gpus]
    if not larger or gpus.bit_count() == 1:
        return verdict
    (peers, usual), same = max(larger), sizes[gpus]
    needed = same * (100 if gpus in _RARER_SIZES and same > 1 else MIN_PEERS)
    return verdict._replace(usual_gpus=usual, gpu_peers=peers) if peers >= needed else verdict


def _port_verdicts(nodes: Mapping[Build, int]) -> dict[Build, Verdict]:
    total, up, never_up = sum(nodes.values()), Counter[PortKey](), Counter[PortKey]()
    for build, count in nodes.items():
        up.update(dict.fromkeys(build.ports_up, count))
        never_up.update(dict.fromkeys(build.ports_never_up, count))
    usual = {key[0] for key, count in up.items() if _is_rare(total - count, count)}
    verdicts = {}
    for build in nodes:
        down = frozenset(key[0] for key in build.ports_never_up if _is_rare(never_up[key], up[key]))
        absent = usual - build.port_names
        absent = absent if 2 * len(absent) < len(usual) else set()
        # Ports that are up only here stand in for the others: the node is cabled or numbered in another way.
        spare = sum(key[0] not in usual and _is_rare(up[key], total - up[key]) for key in build.ports_up)
        if len(down) + len(absent) > spare:
            verdicts[build] = Verdict(down_ports=down, absent_ports=tuple(sorted(absent)))
    return verdicts
