"""Reads the output of `scontrol show node`, the one format that is the same from 22.05 on.

scontrol indents a Reason's further lines, but prints Comment and Extra as they are, so they can imitate a whole
node. Each listing is therefore asked for with a random seal in its time format: text written earlier cannot hold it.

Limits: a node that has never booted or run a job shows no time, so it has no seal. Where text imitates such a node
exactly, and the two cannot be told apart, its state is unreadable; an imitation under an unused name passes for a
node. A line of a Comment that imitates one of that node's later fields is taken for that field.
"""

import re
import secrets
from collections import Counter
from collections.abc import Collection
from functools import lru_cache

from healthguard.adapters.schedulers.slurm.nodes import SlurmError, SlurmNode

_START = "\n\nNodeName="
_FIELD = "\n   "
_NAME = re.compile(r"\S+")
_FREE_TEXT = re.compile(r"\n   (?:Comment|Extra)=")
_STATE = re.compile(r"\n   State=(\S+) [^\n]*?\bWeight=(\d{1,10})\b")
_REASON = re.compile(r"\n   Reason=([^\n]*(?:\n {10}[^\n]*)*)")
_LAST_FIELD = re.compile(r"   (?:Instance(?:Id|Type)|ReservationName|TLSCert\w+|Topology)=")


class NodeListing:
    """One call of scontrol. It must run with `time_format` as SLURM_TIME_FORMAT, and without `--oneliner`."""

    def __init__(self) -> None:
        # 22.05 has 31 characters for a time.
        self._seal = "~" + secrets.token_hex(8)
        self.time_format = "%s" + self._seal

    def parse(self, output: bytes, names: Collection[str] | None = None) -> dict[str, SlurmNode]:
        """`names` are those that the call asked for, if it did. Raises SlurmError."""
        text = output.decode(errors="surrogateescape")
        if text.strip() == "No nodes in the system":
            return {}
        before, *blocks = f"\n\n{text}".removesuffix("\n\n").split(_START)
        if before or not text.endswith("\n\n"):
            raise SlurmError(f"scontrol's output is not a whole list of nodes: {text[:80]!r}")

        # Until a node shows free text, what follows it can only be the next node.
        sure, open_text = [], False
        for block in blocks:
            head = _head(block)
            sure.append(not open_text or self._seal in head.partition(f"{_FIELD}TLSCert")[0])
            if sure[-1]:
                open_text = len(head) < len(block)
        known = {_name(block) for block, is_node in zip(blocks, sure, strict=True) if is_node}

        records: list[list[str]] = []
        for block, is_node in zip(blocks, sure, strict=True):
            if is_node or (_name(block) not in known and _could_be_node(block, names)):
                records.append([block])
            else:
                records[-1].append(block)
        nodes = [self._node(_START.join(parts)) for parts in records]
        counts = Counter(node.name for node in nodes)
        return {node.name: node if counts[node.name] == 1 else SlurmNode(node.name) for node in nodes}

    def _node(self, block: str) -> SlurmNode:
        head = _head(block)
        state = _STATE.search(head)
        if state is None:
            return SlurmNode(_name(block))
        booted, sealed, _ = _field(head, "BootTime").partition(self._seal)
        comment, extra = _free_text(block[len(head) :])
        return SlurmNode(
            name=_name(block),
            state=_flags(state[1]),
            weight=int(state[2]),
            gres=_field(head, "Gres"),
            partitions=_items(_field(head, "Partitions")),
            features=_items(_field(head, "AvailableFeatures")),
            boot_time=float(booted) if sealed and booted.isdecimal() else None,
            reason=self._reason(head),
            comment=comment,
            extra=extra,
        )

    def _reason(self, head: str) -> str:
        found = _REASON.search(head)
        if found is None:
            return ""
        first, *rest = found[1].split("\n" + " " * 10)
        if first.endswith(f"{self._seal}]"):
            first = first.rpartition(" [")[0]
        return "\n".join([first, *rest])


def _name(block: str) -> str:
    found = _NAME.match(block)
    return found[0] if found else ""


def _head(block: str) -> str:
    """All that comes before a node's free text."""
    found = _FREE_TEXT.search(block)
    return block[: found.start()] if found else block


def _could_be_node(block: str, names: Collection[str] | None) -> bool:
    head = _head(block)
    return (names is None or _name(block) in names) and bool(_STATE.search(head)) and _field(head, "CfgTRES") != ""


def _field(head: str, key: str) -> str:
    """The rest of the line that starts with this key."""
    value = head.partition(f"{_FIELD}{key}=")[2].partition("\n")[0].strip()
    return "" if value == "(null)" else value


def _free_text(tail: str) -> tuple[str, str]:
    """Comment and Extra, from the part of a node that starts with one of them."""
    if not tail:
        return "", ""
    lines = tail.split("\n")
    while _LAST_FIELD.match(lines[-1]):
        lines.pop()
    key, _, text = "\n".join(lines).partition("=")
    if key.endswith("Extra"):
        return "", text
    comment, found, extra = text.rpartition(f"{_FIELD}Extra=")
    return (comment, extra) if found else (text, "")


@lru_cache(maxsize=1024)
def _flags(state: str) -> frozenset[str]:
    return frozenset(state.split("+"))


@lru_cache(maxsize=1024)
def _items(text: str) -> tuple[str, ...]:
    return tuple(text.split(",")) if text else ()
