"""Parses the output of `scontrol show node`, which is the only format that is the same in every Slurm from 22.05 on.

scontrol prints Comment and Extra unescaped, so their text can look like a whole node. To tell real nodes from such
text, each call puts a random string, the seal, into SLURM_TIME_FORMAT. A real node shows the seal in its times. Text
that was written before the call cannot contain it.

Limits: a node that has never booted or run a job shows no time, and so no seal. If a Comment imitates such a node
exactly, the node's state is unreadable. An imitation with an unused name is taken for a node. A line of a Comment that
starts as a field does, with three spaces and `Key=`, is taken for a field.

Each release of Slurm adds fields, in any place. So a field is found by its key, and one that is not known is skipped.
"""

import json
import re
import secrets
from collections import Counter
from collections.abc import Collection
from functools import cache, lru_cache

from healthguard.adapters.schedulers.slurm.nodes import SlurmError, SlurmNode

_START = "\n\nNodeName="
_FIELD = "\n   "
_NULL = "(null)"
_NAME = re.compile(r"\S+")
_KEY = r"[A-Z][\w:/]*="
_LINE = rf"\n   (?!Reason=)(?:(?!Comment=|Extra=){_KEY}\S* +)*?"
"""The start of a line, and any fields on it that are not free text."""
_FREE_TEXT = re.compile(rf"{_LINE}(Comment|Extra)=")
_EXTRA = re.compile(rf"{_LINE}Extra=")
_REASON = re.compile(rf"\n   (?:{_KEY}\S* +)*?Reason=([^\n]*(?:\n {{10}}[^\n]*)*)")
_ANY_FIELD = re.compile(rf"\n   (?:\n   )?{_KEY}")
_LAST_FIELD = re.compile(r"\n   (?:Instance(?:Id|Type)|ReservationName|TLSCert\w+|Topology|Parameters)=")
_SAME_LINE = re.compile(rf" +{_KEY}.*")
_NOTE_ALONE = re.compile(rf"(\[healthguard:\S*\]){_SAME_LINE.pattern}")
_WEIGHT = re.compile(r"\d{1,10}", re.ASCII)
_LINES = r"[^\n]*+(?:\n[^\n]*+)*?"
"""The rest of a line, and as few whole lines as will do."""
_USUAL = re.compile(
    rf"(\S++){_LINES}\n   AvailableFeatures=(\S*+){_LINES}\n   Gres=(\S*+)"
    rf"{_LINES}\n   State=([A-Z]\S*+)(?: (?!Weight=)\S++)*+ Weight=([0-9]{{1,10}})(?!\S)"
    rf"{_LINES}\n   Partitions=(\S*+){_LINES}\n   BootTime=(\S*+) SlurmdStartTime=(\S*+)"
)
"""The fields that we read, in their usual order. It is only a shortcut: a node that does not match is read by key."""


def new_seal() -> str:
    """It is short, because Slurm 22.05 has only 31 characters for a formatted time."""
    return "~" + secrets.token_hex(8)


class NodeListing:
    """Parses one call of scontrol, which must run with `time_format` as SLURM_TIME_FORMAT, and without `--oneliner`."""

    def __init__(self) -> None:
        self._seal = new_seal()
        self.time_format = "%s" + self._seal
        self._sealed = re.compile(rf"(?: (?:Boot|SlurmdStart|LastBusy|ResumeAfter)Time=|@)\d+{self._seal}")

    def parse(self, output: bytes, names: Collection[str] | None = None) -> dict[str, SlurmNode]:
        """`names` are those that the call asked for, if it did. Raises SlurmError."""
        text = output.decode(errors="surrogateescape")
        if text.strip() == "No nodes in the system":
            return {}
        before, *blocks = f"\n\n{text}".removesuffix("\n\n").split(_START)
        if before or not text.endswith("\n\n"):
            raise SlurmError(f"scontrol's output is not a whole list of nodes: {text[:80]!r}")

        # A block is surely a node if it has the seal, or if the node before it has no Comment or Extra.
        sure, after_free_text, heads = [], False, list(map(_head, blocks))
        for block, head in zip(blocks, heads, strict=True):
            sure.append(not after_free_text or bool(self._sealed.search(head)))
            if sure[-1]:
                after_free_text = len(head) < len(block)
        known = set() if all(sure) else {_name(block) for block, is_node in zip(blocks, sure, strict=True) if is_node}

        records: list[tuple[str, list[str]]] = []
        for block, head, is_node in zip(blocks, heads, sure, strict=True):
            if is_node or (_name(block) not in known and _could_be_node(block, names)):
                records.append((head, [block]))
            else:
                records[-1][1].append(block)
        nodes = [self._node(_START.join(parts), head) for head, parts in records]
        counts = Counter(node.name for node in nodes)
        return {node.name: node if counts[node.name] == 1 else SlurmNode(node.name) for node in nodes}

    def _node(self, block: str, head: str) -> SlurmNode:
        if len(head) == len(block) and "Reason=" not in block and (usual := _USUAL.match(block)):
            return self._plain_node(block, usual)
        reason = _search(_REASON, head, "Reason=")
        fixed = head[: reason.start()] if reason else head
        state, weight = _field(fixed, "State"), _field(fixed, "Weight")
        if not state or not _WEIGHT.fullmatch(weight):
            return SlurmNode(_name(block))
        comment, extra = _free_text(block[len(head) :])
        return SlurmNode(
            name=_name(block),
            state=_flags(state),
            weight=int(weight),
            gres=_field(fixed, "Gres"),
            partitions=_items(_field(fixed, "Partitions")),
            features=_items(_field(fixed, "AvailableFeatures")),
            boot_time=self._time(_field(fixed, "BootTime")),
            reason=self._reason(reason[1]) if reason else "",
            comment=comment,
            extra=extra,
            slurmd_started=self._time(_field(fixed, "SlurmdStartTime")),
            instance_id=_late_field(block, "InstanceId"),
            reservation=_late_field(block, "ReservationName"),
        )

    def _plain_node(self, block: str, usual: re.Match[str]) -> SlurmNode:
        """A node without any free text, as most are."""
        name, features, gres, state, weight, partitions, booted, started = usual.groups()
        return SlurmNode(
            name=name,
            state=_flags(state),
            weight=int(weight),
            gres="" if gres == _NULL else gres,
            partitions=() if partitions == _NULL else _items(partitions),
            features=() if features == _NULL else _items(features),
            boot_time=self._time(booted),
            slurmd_started=self._time(started),
            instance_id=_late_field(block, "InstanceId"),
            reservation=_late_field(block, "ReservationName"),
        )

    def _time(self, value: str) -> float | None:
        seconds, sealed, _ = value.partition(self._seal)
        return float(seconds) if sealed and seconds.isdecimal() else None

    def _reason(self, text: str) -> str:
        first, *rest = text.split("\n" + " " * 10)
        signed, sealed, _ = first.partition(f"{self._seal}]")
        return "\n".join([signed.rpartition(" [")[0] if sealed else first, *rest])


def _name(block: str) -> str:
    found = _NAME.match(block)
    return found[0] if found else ""


def _search(pattern: re.Pattern[str], text: str, *keys: str) -> re.Match[str] | None:
    """Starts at the first line that has one of the keys, which is much faster than trying the pattern on each line."""
    places = [place for place in map(text.find, keys) if place >= 0]
    return pattern.search(text, text.rfind("\n", 0, min(places))) if places else None


def _head(block: str) -> str:
    """All that comes before a node's free text."""
    if "Comment=" not in block and "Extra=" not in block:
        return block
    found = _search(_FREE_TEXT, block, "Comment=", "Extra=")
    return block[: found.start()] if found else block


def _could_be_node(block: str, names: Collection[str] | None) -> bool:
    head = _head(block)
    return (names is None or _name(block) in names) and all(_field(head, key) for key in ("Weight", "CfgTRES"))


def _field(text: str, key: str) -> str:
    """The value of a field that has no spaces in it, wherever on a line it is."""
    found = text.find(f"{_FIELD}{key}=")
    start = found + len(_FIELD) if found >= 0 else text.find(f" {key}=") + 1
    value = _NAME.match(text, start + len(key) + 1) if start else None
    return value[0] if value and value[0] != _NULL else ""


def _late_field(block: str, key: str) -> str:
    """The value of a field that comes after the free text. It is the last line with that key that counts."""
    place = block.find(key)
    found = _late_pattern(key).findall(block, max(0, block.rfind("\n", 0, place))) if place >= 0 else None
    return found[-1] if found else ""


@cache
def _late_pattern(key: str) -> re.Pattern[str]:
    return re.compile(rf"{_LINE}{key}=(\S*)")


def _free_text(tail: str) -> tuple[str, str]:
    """Comment and Extra, from the part of a node that starts with one of them."""
    if not (first := _FREE_TEXT.match(tail)):
        return "", ""
    text = tail[first.end() :]
    if first[1] == "Extra":
        return "", _extra(text)
    if not (extras := list(_EXTRA.finditer(text))):
        return _without_later_lines(text), ""
    return _without_later_lines(text[: extras[-1].start()]), _extra(text[extras[-1].end() :])


def _without_later_lines(text: str) -> str:
    """Cuts free text at the next line that starts as a field does. Text with an empty line imitates a whole node."""
    found = (_LAST_FIELD if "\n\n" in text else _ANY_FIELD).search(text)
    text = text[: found.start()] if found else text
    alone = _NOTE_ALONE.fullmatch(text)
    return alone[1] if alone else text


def _extra(text: str) -> str:
    """A JSON object shows where it ends, so it can also be told from the fields that follow on its line."""
    text = _without_later_lines(text)
    if not text.startswith("{") or "=" not in text:
        return text
    try:
        end = json.JSONDecoder().raw_decode(text)[1]
    except (ValueError, RecursionError):
        return text
    return text[:end] if _SAME_LINE.fullmatch(text, end) else text


@lru_cache(maxsize=1024)
def _flags(state: str) -> frozenset[str]:
    return frozenset(state.split("+"))


@lru_cache(maxsize=1024)
def _items(text: str) -> tuple[str, ...]:
    return tuple(text.split(",")) if text else ()
