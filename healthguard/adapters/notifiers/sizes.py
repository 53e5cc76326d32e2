"""Makes a message small enough to be sent, and smaller still if its service refuses it.

Details go first, and then findings or the names of nodes, whichever take more room. Every finding loses the same
details, and every node keeps a finding before any keeps two. So one node's long texts cannot push another node out of
a message.
"""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from healthguard.adapters.notifiers.details import cut
from healthguard.model.findings import Evidence, Finding, GpuIdentity
from healthguard.model.messages import Message, most_important
from healthguard.model.report import Job

MAX_BYTES = 256 * 1024
"""No notifier is given a message whose JSON is longer."""
SMALLER = (32 * 1024, 4 * 1024)
BARE_NODES = 10
_DETAIL = ((4, 200), (1, 60))
"""How many jobs, events and notes a finding keeps, and how many bytes of each text."""


def each_size(message: Message) -> Iterator[Message]:
    """The messages to try, the largest first. The last has only the key, the summary and a few nodes."""
    sent = None
    for limit in (MAX_BYTES, *SMALLER):
        if (fitted := fit(message, limit)) != sent:
            yield (sent := fitted)
    if (bare := _bare(message)) != sent:
        yield bare


def fit(message: Message, limit: int = MAX_BYTES) -> Message:
    """The message itself if its JSON fits. Otherwise a copy that does, and whose `omitted` says what it lacks."""
    return next((one for one in _shrinking(message) if _size(one) <= limit), None) or _bare(message)


def _size(value: object) -> int:
    return len(msgspec.json.encode(value))


def _shrinking(message: Message) -> Iterator[Message]:
    yield message
    findings = message.findings
    for count, width in _DETAIL:
        findings = [_slim(finding, count, width) for finding in message.findings]
        yield _with(message, findings, message.nodes)
    nodes = message.nodes
    while len(findings) > 1 or len(nodes) > BARE_NODES:
        names_are_longer = len(nodes) > BARE_NODES and _size(nodes) > _size(findings)
        if len(findings) > 1 and not names_are_longer:
            findings = most_important(findings, len(findings) * 3 // 4)
        else:
            nodes = _some_nodes(message, max(BARE_NODES, len(nodes) * 3 // 4))
        yield _with(message, findings, nodes)


def _some_nodes(message: Message, count: int) -> list[str]:
    """The nodes of the most important findings come before the others."""
    first = [finding.node for finding in message.findings if finding.node in message.nodes]
    return sorted(filter(None, list(dict.fromkeys([*first, *message.nodes]))[:count]))


def _with(message: Message, findings: list[Finding], nodes: list[str]) -> Message:
    left_out = [message.omitted, "details of the findings" if findings else ""]
    if dropped := len(message.findings) - len(findings):
        left_out.append(f"{dropped} of the {len(message.findings)} listed findings")
    if dropped := len(message.nodes) - len(nodes):
        left_out.append(f"{dropped} of the {len(message.nodes)} nodes")
    named = {name for finding in findings for name in (finding.node, *finding.nodes)}
    actions = {name: cut(words, 600) for name, words in message.actions.items() if name in named}
    return replace(message, findings=findings, nodes=nodes, actions=actions, omitted="; ".join(filter(None, left_out)))


def _bare(message: Message) -> Message:
    """A character may be what was refused, so this summary is ASCII. A resolve keeps its own, which identifies it."""
    plain = cut(message.summary.encode("ascii", "replace").decode(), 600)
    bare = _with(message, [], _some_nodes(message, BARE_NODES))
    return replace(bare, summary=plain if message.status == "firing" else cut(message.summary, 2000))


def _slim(finding: Finding, count: int, width: int) -> Finding:
    def short(text: str | None) -> str | None:
        return text and cut(text, width)

    old, gpu = finding.evidence, finding.evidence.gpu
    evidence = Evidence(
        condition=short(old.condition),
        values={cut(name, width): value for name, value in list(old.values.items())[: 4 * count]},
        notes={cut(name, width): cut(note, width) for name, note in list(old.notes.items())[:count]},
        readings=old.readings if count > 1 else {},
        events=[replace(tally, text=short(tally.text), boot_id=None) for tally in old.events[:count]],
        gpu=gpu and GpuIdentity(short(gpu.uuid), gpu.index, short(gpu.pci), short(gpu.model), short(gpu.serial)),
        jobs=[Job(cut(job.id, width), short(job.team), short(job.user)) for job in old.jobs[:count]],
        versions={cut(name, width): cut(text, width) for name, text in list(old.versions.items())[:count]},
    )
    return replace(
        finding,
        subject=cut(finding.subject, 200),
        nodes=finding.nodes[: 16 * count],
        summary=cut(finding.summary, 4 * width),
        runbook=cut(finding.runbook, 4 * width),
        boot_id=short(finding.boot_id),
        evidence=evidence,
    )
