"""The evidence as plain text without wrapping, so that it can be pasted into a vendor's form."""

from collections.abc import Iterator

from healthguard.catalogue import kind_of
from healthguard.features.evidence.schema import GpuEvidence, NodeEvidence
from healthguard.model.findings import Finding, GpuIdentity, Tally
from healthguard.model.remediation import Attempt
from healthguard.model.text import one_line, plural, utc


def render(found: NodeEvidence) -> str:
    return "\n".join(map(_clean, _lines(found)))


def _clean(line: str) -> str:
    return " " * (len(line) - len(line.lstrip(" "))) + one_line(line, 4000)


def _lines(found: NodeEvidence) -> Iterator[str]:
    yield f"Hardware evidence for {found.node}, cluster {found.cluster}"
    yield f"Written {utc(found.time)}. Times are UTC, and say when healthguard learned of each thing."
    yield f"Versions: {', '.join(f'{name} {value}' for name, value in sorted(found.versions.items())) or 'unknown'}"
    if now := found.lifecycle:
        yield f"Now: {now.step} since {utc(now.since)}; it waits for {now.waits_for}"
    sections = {
        "GPUs": [line for gpu in found.gpus for line in _gpu(gpu)],
        "Xids and other kernel events": [
            line
            for event in found.events
            for line in _tally(event, f"{event.meaning}{f' ({event.uuid})' if event.uuid else ''}")
        ],
        "Findings": [line for finding in found.findings for line in _finding(finding, found.node)],
        "Replacements": [f"{utc(one.time)}  {_named(one.old)} by {_named(one.new)}" for one in found.replacements],
        "What was tried": [_attempt(one) for one in found.attempts],
        "Returns to service after a fault": [
            f"{utc(one.time)}  {', '.join(one.rules)} on {', '.join(one.gpus) or 'the node'}, "
            f"after {one.cured_by or 'a repair from outside'}"
            for one in found.past_faults
        ],
        "Life cycle": [f"{utc(entry.time)}  {entry.text}" for entry in found.log],
    }
    for title, lines in sections.items():
        yield from ("", title, *(f"  {line}" for line in lines or ["None recorded."]))


def _named(gpu: GpuIdentity) -> str:
    return f"{gpu.subject} (serial {gpu.serial or 'unknown'})"


def _attempt(one: Attempt) -> str:
    gpus = f" of {', '.join(one.gpus)}" if one.gpus else ""
    outcome = "no outcome yet" if one.ok is None else "succeeded" if one.ok else "failed"
    return f"{utc(one.started)}  {one.purpose} '{one.name}'{gpus}: {outcome}{one.note and ': '}{one.note}"


def _counts(values: dict[str, int]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())


def _gpu(gpu: GpuEvidence) -> Iterator[str]:
    state = {"missing": f", missing since {utc(gpu.since)}", "replaced": f", replaced {utc(gpu.since)}"}
    yield f"GPU{'' if gpu.index is None else f' {gpu.index}'}: {gpu.model or 'unknown model'}{state.get(gpu.state, '')}"
    for label, value in (("Serial", gpu.serial), ("UUID", gpu.uuid), ("Address", gpu.pci), ("VBIOS", gpu.vbios)):
        yield f"  {label:9}{value or 'unknown'}"
    if gpu.other_nodes:
        yield f"  Also in  {', '.join(gpu.other_nodes)}"
    yield f"  Memory   {_counts(gpu.memory) or 'no fresh reading'}"
    for point in gpu.memory_history:
        yield f"    {utc(point.time)}  {f'in {point.node}: ' if gpu.other_nodes else ''}{_counts(point.values)}"


def _tally(tally: Tally, what: str) -> Iterator[str]:
    until = f", the last at {utc(tally.last)}" if tally.last > tally.first else ""
    yield f"{utc(tally.first)}  {what}{f' at {tally.pci}' if tally.pci else ''}, {plural(tally.count, 'time')}{until}"
    if tally.text:
        yield f"  {tally.text}"


def _finding(finding: Finding, node: str) -> Iterator[str]:
    where = "" if finding.node == node else f" in {finding.node}"
    yield f"{utc(finding.opened)}  {finding.rule}{where}: {finding.summary}"
    if finding.evidence.gpu:
        yield f"  {_named(finding.evidence.gpu)}"
    for tally in finding.evidence.events:
        kind = kind_of(tally.kind)
        name = kind.label if kind.codes and kind.label else tally.kind
        yield from (f"  {line}" for line in _tally(tally, name if tally.code is None else f"{name} {tally.code}"))
    yield "  Still open" if finding.cleared is None else f"  Cleared {utc(finding.cleared)}: {finding.cleared_because}"
