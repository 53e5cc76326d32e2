"""The parts of a message that all notifiers share. The main one is `describe`: a finding as labelled lines.

Every line is plain text of bounded length, so the whole has a bounded size. Escaping is the notifier's job.
"""

import re
from collections.abc import Sequence

from healthguard.catalogue import kind_of
from healthguard.model.findings import Finding, GpuIdentity, Tally, describe_versions
from healthguard.model.hosts import fold
from healthguard.model.messages import Message
from healthguard.model.report import Job
from healthguard.model.signals import Scope
from healthguard.model.text import format_number, one_line, plural, utc

_LINE = 1000
_LISTED = 8
_GIB = 2.0**30
_READINGS = (
    ("temperature", "temperature", "", 1.0, " °C"),
    ("memory temperature", "memory_temperature", "", 1.0, " °C"),
    ("clock", "sm_clock", "sm_clock_max", 1.0, " MHz"),
    ("memory", "memory_used", "memory_total", _GIB, " GiB"),
    ("power", "power", "power_limit", 1.0, " W"),
    ("utilisation", "util", "", 0.01, "%"),
)
"""A label, a signal, the signal that is its maximum, and the size and name of their unit."""
_UNITS = {name: unit for _, signal, most, scale, unit in _READINGS if scale == 1 for name in (signal, most)}
_PLAIN = re.compile(r"(\w+)|(?:avg|min|max)\((\w+)\[.*")
"""A signal, or a window that keeps its unit."""


def describe(finding: Finding, message: Message) -> dict[str, str]:
    """A finding's text by label. What is not known is left out."""
    evidence = finding.evidence
    nodes = [finding.node] if finding.node else finding.nodes
    done = [(node, message.actions[node]) for node in nodes if node in message.actions]
    lines = {
        "test": "This is a test of the route. Nothing is wrong, and there is nothing to do." if message.test else "",
        "node": fold(nodes),
        "gpu": _gpu(evidence.gpu) if evidence.gpu else finding.subject if finding.scope is Scope.GPU else "",
        "port": finding.subject if finding.scope is Scope.PORT else "",
        "what happened": finding.summary,
        "cleared": ""
        if finding.cleared is None
        else ": ".join(filter(None, [_utc(finding.cleared), finding.cleared_because])),
        "events": _join_some([_events(tally) for tally in evidence.events]),
        "values": ", ".join(f"{name} = {_value(name, value)}" for name, value in evidence.values.items()),
        "condition": evidence.condition or "",
        "readings": _readings(evidence.readings),
        "versions": describe_versions(evidence.versions),
        "jobs": _join_some([_job(job) for job in evidence.jobs])
        or (finding.subject if finding.scope is Scope.JOB else ""),
        "what healthguard did": _join_some([words if len(nodes) == 1 else f"{node}: {words}" for node, words in done]),
        "warning": finding.job_outcome
        if finding.job_outcome or finding.ends_job is None or finding.cleared is not None
        else f"if this goes on, on all the job's GPUs, healthguard ends the job at {_utc(finding.ends_job)} or later",
        "what to do": finding.runbook,
        "what clears it": finding.clears,
        "rule": finding.rule,
        "since": _utc(finding.opened),
        "link": message.link or "",
    }
    return {label: one_line(text, _LINE) for label, text in lines.items() if text}


def _join_some(items: Sequence[str]) -> str:
    more = [f"and {len(items) - _LISTED} more"] if len(items) > _LISTED else []
    return "; ".join([*items[:_LISTED], *more])


def _gpu(gpu: GpuIdentity) -> str:
    parts = [
        None if gpu.index is None else gpu.label,
        gpu.model,
        gpu.serial and f"serial {gpu.serial}",
        gpu.pci and f"PCI {gpu.pci}",
        gpu.uuid,
    ]
    return ", ".join(filter(None, parts))


def _value(name: str, value: float | None) -> str:
    """The value in the unit that the threshold is written in. A size in bytes is also given in GiB."""
    if value is None or not (found := _PLAIN.fullmatch(name)):
        return format_number(value, 6)
    signal = found[1] or found[2]
    if signal in ("memory_used", "memory_total"):
        return f"{format_number(value, 6)} ({value / _GIB:.1f} GiB)"
    return format_number(value, 6) + _UNITS.get(signal, "")


def _readings(readings: dict[str, float]) -> str:
    parts = []
    for label, name, most, scale, unit in _READINGS:
        if name in readings:
            numbers = (f"{round(readings[one] / scale, 1):g}" for one in (name, most) if one in readings)
            parts.append(f"{label} {' of '.join(numbers)}{unit}")
    return ", ".join(parts)


def _events(tally: Tally) -> str:
    title = kind_of(tally.kind).title or tally.kind.replace("_", " ")
    name = title + ("" if tally.code is None else f" {tally.code}")
    times = "" if tally.count == 1 else f", {plural(tally.count, 'time')}"
    return name + times + (f" ({one_line(tally.text, 200)})" if tally.text else "")


def _job(job: Job) -> str:
    whose = ", ".join(filter(None, [job.team and f"team {job.team}", job.user and f"user {job.user}"]))
    return f"{job.id} ({whose})" if whose else job.id


def _utc(time: float) -> str:
    return f"{utc(time)} UTC"


_LINK = re.compile(r"https?://[^\s<>\"]*[^\s<>\".,;:)]")
_MENTION = re.compile(r"<(?=[!@#])|(?<![A-Za-z0-9])@(?=\w)")
ZERO_WIDTH_SPACE = "\u200b"


def runbook_link(message: Message) -> str | None:
    """The first URL in the runbook of the finding that matters most."""
    found = _LINK.search(message.findings[0].runbook[:4096]) if message.findings else None
    return found[0] if found else None


def omission(message: Message, shown: int) -> str:
    """What a notifier that shows only the first few findings must add. Empty if it shows all that there is."""
    unshown = plural(len(message.findings) - shown, "more finding") if len(message.findings) > shown else ""
    left_out = "; ".join(filter(None, [unshown, message.omitted]))
    return left_out and f"Not shown: {left_out}. `healthguard status` lists the other findings."


def unmention(text: str) -> str:
    """Adds invisible spaces, so that no chat service finds a mention such as `<!channel>` or `@all` in the text."""
    return _MENTION.sub(rf"\g<0>{ZERO_WIDTH_SPACE}", text)


def cut(text: str, limit: int) -> str:
    """Shortens the text so that it fits, whether the service counts characters or bytes."""
    data = text.encode()
    return text if len(data) <= limit else data[: limit - 3].decode(errors="ignore") + "..."
