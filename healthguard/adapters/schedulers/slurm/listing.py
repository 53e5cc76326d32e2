"""Parses the output of `scontrol show node`, which is the only format that is the same in every Slurm from 22.05 on.

scontrol prints Comment and Extra unescaped, so their text can look like a whole node. To tell real nodes from such
text, each call puts a random string, the seal, into SLURM_TIME_FORMAT. A real node shows the seal in its times. Text
that was written before the call cannot contain it.

Limits: a node that has never booted or run a job shows no time, and so no seal. If a Comment imitates such a node
exactly, the node's state is unreadable. An imitation with an unused name is taken for a node. A line of a Comment that
looks like a later field of the same node is taken for that field.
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


def new_seal() -> str:
    """It is short, because Slurm 22.05 has only 31 characters for a formatted time."""
    return "~" + secrets.token_hex(8)


class NodeListing:
    """Parses one call of scontrol, which must run with `time_format` as SLURM_TIME_FORMAT, and without `--oneliner`."""

    def __init__(self) -> None:
        self._seal = new_seal()
        self.time_format = "%s" + self._seal

    def parse(self, output: bytes, names: Collection[str] | None = None) -> dict[str, SlurmNode]:
        """`names` are those that the call asked for, if it did. Raises SlurmError."""
        text = output.decode(errors="surrogateescape")
        if text.strip() == "No nodes in the system":
            return {}
        before, *blocks = f"\n\n{text}".removesuffix("\n\n").split(_START)
        if before or not text.endswith("\n\n"):
            raise SlurmError(f"scontrol's output is not a whole list of nodes: {text[:80]!r}")

        # A block is surely a node if it has the seal, or if the node before it has no Comment or Extra.
        sure, after_free_text = [], False
        for block in blocks:
            head = _head(block)
            sure.append(not after_free_text or self._seal in head.partition(f"{_FIELD}TLSCert")[0])
            if sure[-1]:
                after_free_text = len(head) < len(block)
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
