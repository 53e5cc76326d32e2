"""Our note on a node: the mark, the Weight that we changed, and whether we ordered a reboot.

It is stored under the key `healthguard` of a JSON object in Extra. If someone else uses Extra, it is a suffix in
brackets on Comment. Both fields survive a reconfigure and a restart of slurmctld, but anyone can overwrite them.
"""

import json
import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from healthguard.adapters.schedulers.slurm.nodes import SlurmNode
from healthguard.model.scheduling import MARK_VERSION, Mark

KEY = "healthguard"
_IN_COMMENT = re.compile(rf"(?:\A| )\[{KEY}:(\{{\S*)\]")
_TO_ESCAPE = re.compile(r"\\.|[ ']")
_ESCAPES = {" ": r"\u0020", "'": r"\u0027", r"\"": r"\u0022"}
_Weight = Annotated[int, Meta(ge=0, lt=2**32)]


class WeightChange(Struct, frozen=True):
    prior: _Weight = field(name="prior")
    ours: _Weight = field(name="ours")


class NodeNote(Struct, frozen=True, omit_defaults=True):
    """If a note that was read from a node has no mark, then this version cannot read its mark."""

    mark: Mark | None = field(default=None, name="mark")
    weight: WeightChange | None = field(default=None, name="weight")
    rebooted: bool = field(default=False, name="rebooted")


def read_note(node: SlurmNode) -> NodeNote | None:
    if (extra := _our_extra(node.extra)) is not None:
        return _note(extra[KEY])
    if found := _IN_COMMENT.search(node.comment):
        return _note(_load(found[1]))
    return None


def place_note(node: SlurmNode, note: NodeNote | None) -> tuple[str, str]:
    """The node's Comment and Extra with this note in place of the one they hold. All else in them is kept."""
    comment = _IN_COMMENT.sub("", node.comment)
    extra = _our_extra(node.extra) if node.extra else {}
    if extra is None:
        if note is not None:
            suffix = f"[{KEY}:{_dump(note)}]"
            comment = f"{comment} {suffix}" if comment else suffix
        return comment, node.extra
    extra.pop(KEY, None)
    if note is not None:
        extra = {KEY: note, **extra}
    return comment, _dump(extra) if extra else ""


def _our_extra(text: str) -> dict[str, Any] | None:
    """Extra as an object, if it has our key. Another tool may have added keys of its own."""
    if f'"{KEY}"' not in text:
        return None
    extra = _load(text)
    if isinstance(extra, dict):
        return extra if KEY in extra else None
    return {KEY: None} if text.startswith(f'{{"{KEY}":') else None


def _note(value: Any) -> NodeNote:
    """Each part is read alone, so that a Weight can be restored even beside a mark from a later version."""
    if not isinstance(value, dict):
        return NodeNote()
    try:
        mark = msgspec.convert(value.get("mark"), Mark)
    except (msgspec.ValidationError, UnicodeError):
        mark = None
    try:
        weight = msgspec.convert(value.get("weight"), WeightChange)
    except (msgspec.ValidationError, UnicodeError):
        weight = None
    return NodeNote(mark if mark and mark.version == MARK_VERSION else None, weight, value.get("rebooted") is True)


def _load(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _dump(value: object) -> str:
    """JSON as one ASCII word, whose only quotes are those around strings. scontrol's input accepts no more."""
    text = json.dumps(value, separators=(",", ":"), default=msgspec.to_builtins)
    return _TO_ESCAPE.sub(lambda found: _ESCAPES.get(found[0], found[0]), text)
