"""`healthguard evidence`. Its text is plain and unwrapped, so that it can be pasted into a vendor's form."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from healthguard.model.errors import UserError
from healthguard.model.text import one_line, plural
from healthguard.terminal.options import DEFAULT_CONTROLLER, CaFile, ControllerUrl, Json, TokenFile

if TYPE_CHECKING:
    from healthguard.model.evidence import GpuEvidence, NodeEvidence
    from healthguard.model.findings import Finding, GpuIdentity, Tally
    from healthguard.model.remediation import Attempt


def evidence(
    node: Annotated[str, typer.Argument(metavar="NODE")],
    controller: ControllerUrl = DEFAULT_CONTROLLER,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write to this file instead.")] = None,
    as_json: Json = False,
) -> None:
    """Write what a vendor asks for in an RMA request."""
    from urllib.parse import quote

    import msgspec

    from healthguard.model.evidence import NodeEvidence
    from healthguard.terminal.client import ask

    if not node.strip(". "):
        raise UserError("name a node")
    body = ask(
        controller, token_file, f"/v1/nodes/{quote(node.strip(), safe='', errors='replace')}/evidence", ca_file=ca_file
    )
    try:
        found = msgspec.json.decode(body, type=NodeEvidence)
    except msgspec.DecodeError as error:
        raise UserError(f"the answer from {', '.join(controller)} is not a healthguard controller's: {error}") from None
    text = msgspec.json.format(body).decode() if as_json else "\n".join(map(_clean, _lines(found)))
    if output is None:
        print(text)
        return
    try:
        output.write_text(f"{text}\n", encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write {output}: {error.strerror}") from None


def _clean(line: str) -> str:
    return " " * (len(line) - len(line.lstrip(" "))) + one_line(line, 4000)


def _at(time: float | None) -> str:
    from healthguard.model.text import utc

    return utc(time)


def _lines(found: "NodeEvidence") -> Iterator[str]:
    yield f"Hardware evidence for {found.node}, cluster {found.cluster}"
    yield f"Written {_at(found.time)}. Times are UTC, and say when healthguard learned of each thing."
    yield f"Versions: {', '.join(f'{name} {value}' for name, value in sorted(found.versions.items())) or 'unknown'}"
    if now := found.lifecycle:
        yield f"Now: {now.step} since {_at(now.since)}; it waits for {now.waits_for}"
    sections = {
        "GPUs": [line for gpu in found.gpus for line in _gpu(gpu)],
        "Xids and other kernel events": [
            line
            for event in found.events
            for line in _tally(event, f"{event.meaning}{f' ({event.uuid})' if event.uuid else ''}")
        ],
        "Findings": [line for finding in found.findings for line in _finding(finding, found.node)],
        "Replacements": [f"{_at(swap.time)}  {_named(swap.old)} by {_named(swap.new)}" for swap in found.replacements],
        "What was tried": [_attempt(one) for one in found.attempts],
        "Returns to service after a fault": [
            f"{_at(one.time)}  {', '.join(one.rules)} on {', '.join(one.gpus) or 'the node'}, "
            f"after {one.cured_by or 'a repair from outside'}"
            for one in found.past_faults
        ],
        "Life cycle": [f"{_at(entry.time)}  {entry.text}" for entry in found.log],
    }
    for title, lines in sections.items():
        yield from ("", title, *(f"  {line}" for line in lines or ["None recorded."]))


def _named(gpu: "GpuIdentity") -> str:
    return f"{gpu.subject} (serial {gpu.serial or 'unknown'})"


def _attempt(one: "Attempt") -> str:
    gpus = f" of {', '.join(one.gpus)}" if one.gpus else ""
    outcome = "no outcome yet" if one.ok is None else "succeeded" if one.ok else "failed"
    return f"{_at(one.started)}  {one.purpose} '{one.name}'{gpus}: {outcome}{one.note and ': '}{one.note}"


def _counts(values: dict[str, int]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())


def _gpu(gpu: "GpuEvidence") -> Iterator[str]:
    state = {"missing": f", missing since {_at(gpu.since)}", "replaced": f", replaced {_at(gpu.since)}"}
    yield f"GPU{'' if gpu.index is None else f' {gpu.index}'}: {gpu.model or 'unknown model'}{state.get(gpu.state, '')}"
    for label, value in (("Serial", gpu.serial), ("UUID", gpu.uuid), ("Address", gpu.pci), ("VBIOS", gpu.vbios)):
        yield f"  {label:9}{value or 'unknown'}"
    if gpu.other_nodes:
        yield f"  Also in  {', '.join(gpu.other_nodes)}"
    yield f"  Memory   {_counts(gpu.memory) or 'no fresh reading'}"
    for point in gpu.memory_history:
        yield f"    {_at(point.time)}  {f'in {point.node}: ' if gpu.other_nodes else ''}{_counts(point.values)}"


def _tally(tally: "Tally", what: str) -> Iterator[str]:
    until = f", the last at {_at(tally.last)}" if tally.last > tally.first else ""
    yield f"{_at(tally.first)}  {what}{f' at {tally.pci}' if tally.pci else ''}, {plural(tally.count, 'time')}{until}"
    if tally.text:
        yield f"  {tally.text}"


def _finding(finding: "Finding", node: str) -> Iterator[str]:
    where = "" if finding.node == node else f" in {finding.node}"
    yield f"{_at(finding.opened)}  {finding.rule}{where}: {finding.summary}"
    if finding.evidence.gpu:
        yield f"  {_named(finding.evidence.gpu)}"
    for tally in finding.evidence.events:
        name = {"xid": "Xid", "sxid": "SXid"}.get(tally.kind, tally.kind)
        yield from (f"  {line}" for line in _tally(tally, name if tally.code is None else f"{name} {tally.code}"))
    yield "  Still open" if finding.cleared is None else f"  Cleared {_at(finding.cleared)}: {finding.cleared_because}"
