"""A job as text. The outliers come first. For a large job, only the nodes with outliers are listed."""

from collections.abc import Iterator

from healthguard.features.job.schema import JobView
from healthguard.model.hosts import fold
from healthguard.model.report import Signals
from healthguard.model.status import JobNode
from healthguard.model.text import format_duration, format_number, one_line, plural
from healthguard.terminal.printing import print_table

MAX_GPUS = 64
MAX_LISTED = 10
_NO_GPUS = "No GPU is known to be held by it: it has ended, or its nodes have not reported since a restart."
_TITLES = {
    "slow_gpu": ("Slowest GPU", "Also slow"),
    "slow_rank": ("Slowest rank", "Also slow"),
    "erring_gpu": ("Erring GPU", "Erring GPU"),
    "erring_port": ("Erring port", "Erring port"),
}
_GPU_VALUES = {
    "util": ("util", 100, "%"),
    "sm_active": ("SM", 100, "%"),
    "tensor_active": ("tensor", 100, "%"),
    "sm_clock": ("clock", 1, " MHz"),
    "power": ("power", 1, " W"),
    "temperature": ("temp", 1, " C"),
    "memory_used": ("memory", 2**-30, " GiB"),
}
_PORT_VALUES = ("speed", "errors", "link_downs")


def print_job(view: JobView, everything: bool = False) -> None:
    most = None if everything else MAX_LISTED
    for section in (_heading(view), _outliers(view, most), _findings(view, most)):
        if lines := [one_line(line, 1000) for line in section]:
            print(*lines, sep="\n", end="\n\n")
    if everything or sum(len(node.gpus) for node in view.nodes) <= MAX_GPUS:
        _print_tables(view.nodes)
        return
    named = {(one.node, one.subject) for one in view.outliers}
    by_name = {node.node: node for node in view.nodes}
    odd = [by_name[name] for name in dict.fromkeys(one.node for one in view.outliers) if name in by_name][:MAX_LISTED]
    _print_tables(odd, named)
    print(f"{plural(len(view.nodes) - len(odd), 'node')} not listed; --all lists every node, GPU and port.")


def _number(value: float | None) -> str:
    return format_number(value, 4, missing="")


def _value(name: str, value: float | None) -> str:
    _, scale, unit = _GPU_VALUES[name]
    return "" if value is None else f"{value * scale:.0f}{unit}"


def _heading(view: JobView) -> Iterator[str]:
    facts = [view.user and f"user {view.user}", view.team and f"team {view.team}"]
    if view.age is not None:
        facts.append(f"running for {format_duration(round(view.age if view.age < 600 else view.age // 60 * 60))}")
    name = f" ({view.name})" if view.name else ""
    yield ", ".join(filter(None, [f"Job {view.id}{name}", *facts]))
    gpus = plural(sum(len(node.gpus) for node in view.nodes), "GPU")
    hosts = one_line(fold(node.node for node in view.nodes), 200)
    yield f"{gpus} on {plural(len(view.nodes), 'node')}: {hosts}" if view.nodes else _NO_GPUS
    for title, names in (("Racks", {n.rack for n in view.nodes}), ("Leaf switches", {n.switch for n in view.nodes})):
        if known := sorted(filter(None, names)):
            yield f"{title} ({len(known)}): {one_line(', '.join(known), 200)}"
    counted = ("gpus", "nodes", "age", "server")
    own = [f"{name} {_number(value)}" for name, value in view.signals.items() if name not in counted]
    if own := own + ([] if view.mfu is None else [f"MFU {view.mfu:.1%}"]):
        yield f"Signals: {', '.join(own)}"
    for signal, times in view.ranks.items():
        slowest = (f"rank {rank} {_number(time)} s" for rank, time in list(times.items())[:3])
        yield f"Highest {signal}: {', '.join(slowest)}"
    medians = [
        f"{shown[0]} {_value(name, view.medians[name])}" for name, shown in _GPU_VALUES.items() if name in view.medians
    ]
    if medians:
        yield f"Median GPU: {', '.join(medians)}"


def _cut(lines: list[str], most: int | None) -> list[str]:
    return lines if most is None or len(lines) <= most else [*lines[:most], f"... and {len(lines) - most} more"]


def _outliers(view: JobView, most: int | None) -> Iterator[str]:
    for kind, titles in _TITLES.items():
        texts = [one.text for one in view.outliers if one.kind == kind]
        yield from _cut([f"{titles[position > 0]}: {text}" for position, text in enumerate(texts)], most)
    if not view.nodes:
        return
    if not view.outliers:
        yield "No GPU, rank or port stands out."
    if not view.compared:
        yield "No two of its GPUs have a fresh clock or SM activity, so their speeds were not compared."


def _findings(view: JobView, most: int | None) -> list[str]:
    lines = []
    for one in view.findings:
        shown = f"{one.severity}, dry run" if one.dry_run else one.severity
        lines.append(f"Finding {one.rule} ({shown}): " + " ".join(filter(None, [one.node, one.summary])))
    return _cut(lines, most)


def _throttles(signals: Signals) -> str:
    flags = (name for name, value in signals.items() if value and not name.endswith("_seconds"))
    return ", ".join(name.removeprefix("throttle_") for name in flags if name.startswith("throttle_"))


def _print_tables(nodes: list[JobNode], only: set[tuple[str | None, str]] | None = None) -> None:
    located: list[list[object]] = [[node.node, node.state, node.rack or "", node.switch or ""] for node in nodes]
    gpus: list[list[object]] = [
        [
            *(node.node, (gpu.pci or gpu.uuid) if gpu.index is None else gpu.index),
            *(_value(name, gpu.signals.get(name)) for name in _GPU_VALUES),
            *(_throttles(gpu.signals), gpu.nic or "", ", ".join(gpu.nvlink_peers or ())),
        ]
        for node in nodes
        for gpu in node.gpus
        if only is None or (node.node, gpu.uuid or gpu.pci or str(gpu.index)) in only
    ]
    ports: list[list[object]] = [
        [
            *(node.node, port.name, {None: "", 0.0: "down"}.get(port.signals.get("up"), "up")),
            *(_number(port.signals.get(name)) for name in _PORT_VALUES),
            port.firmware or "",
        ]
        for node in nodes
        for port in node.ports
        if only is None or (node.node, port.name) in only
    ]
    for headings, rows in (
        (("node", "state", "rack", "switch"), located),
        (("node", "gpu", *(shown[0] for shown in _GPU_VALUES.values()), "throttle", "nic", "nvlink"), gpus),
        (("node", "port", "link", "Gb/s", "errors", "link downs", "firmware"), ports),
    ):
        if rows:
            print_table(headings, rows)
            print()
