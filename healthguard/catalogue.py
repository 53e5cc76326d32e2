"""The catalogue of events: every kind, and what each event means.

The core, the policy compiler, the agent and the tools ask here, so that none of them knows a kind by its name. A kind
that belongs to a GPU vendor is listed in that vendor's folder, a kernel message without a code in `message_table`, and
any other kind is a row of `_HOST_KINDS`.
Each event is judged alone. A policy says what repeats and combinations mean.
"""

from collections.abc import Container, Mapping, Sequence
from functools import lru_cache

from msgspec.structs import replace

from healthguard import message_table
from healthguard.message_table import GPU, HOST
from healthguard.model.events import DeviceType, Effect, EventClass, EventKind, FirstRepair, KernelMessage, Meaning
from healthguard.model.report import Event
from healthguard.vendors.registry import VENDORS

Code = tuple[str, int]
"""A kind's name and one of its codes, such as `("xid", 79)`."""


def _no_fault(name: str, effect: Effect) -> EventKind:
    meaning = Meaning(EventClass.BENIGN, FirstRepair.NONE, name.replace("_", " "))
    return EventKind(name=name, meaning=meaning, effect=effect)


_HOST_KINDS = (
    _no_fault("gpu_reset", Effect.GPU_RESET),
    _no_fault("driver_reload", Effect.DRIVER_RELOAD),
)

KINDS = {kind.name: kind for kinds in (*(vendor.event_kinds for vendor in VENDORS), _HOST_KINDS) for kind in kinds}


def is_message(kind: str) -> bool:
    """Whether the kind is one of the table of kernel messages, built-in or a site's."""
    return kind.startswith((f"{GPU}.", f"{HOST}."))


def message_code(kind: str) -> Code:
    return kind, 0


@lru_cache(maxsize=256)
def _message_kind(kind: str) -> EventKind:
    """Only the policy knows the class of a site's message. Without one it is benign."""
    about, _, name = kind.partition(".")
    title = f"kernel message {name}"
    listed = message_table.builtin_meanings().get(kind) or Meaning(EventClass.BENIGN, FirstRepair.NONE, title)

    def with_words(event: Event) -> Meaning:
        return replace(listed, description=describe(event))

    return EventKind(
        name=kind,
        # Events that mean the same are merged, and two dead disks must both be named.
        meaning=with_words if listed.event_class is EventClass.FATAL else listed,
        device=DeviceType.GPU if about == GPU else DeviceType.NONE,
        title=title,
        same_as=message_code(kind),
        of_host=about == HOST,
    )


def kind_of(name: str) -> EventKind:
    """A newer agent can send a kind that is not listed here. Its events are only recorded."""
    return KINDS.get(name) or (_message_kind(name) if is_message(name) else _no_fault(name, Effect.NONE))


def meaning_of(event: Event) -> Meaning:
    meaning = kind_of(event.kind).meaning
    return meaning if isinstance(meaning, Meaning) else meaning(event)


def classify(event: Event, moved: Mapping[Code, EventClass] | None = None) -> EventClass:
    """The class of an event. `moved` holds the codes that a policy has moved to another class.

    A moved code has its new class whatever its text says, except that a recovery is never a fault.
    """
    if dated := kind_of(event.kind).undated:
        event_class = classify(replace(event, kind=dated), moved)
        return EventClass.DEGRADING if event_class is EventClass.FATAL else event_class
    if moved and (code := code_of(event)) and code in moved and not is_recovery(event):
        return moved[code]
    return meaning_of(event).event_class


def is_named(event: Event, event_class: EventClass, classes: Container[str], codes: Container[Code]) -> bool:
    """Whether a rule with these classes and codes selects the event."""
    if event_class in classes and not kind_of(event.kind).of_host:
        return True
    return code_of(event) in codes and not is_recovery(event)


def describe(event: Event, messages: Sequence[KernelMessage] = ()) -> str:
    """One short line for a person, such as `Xid 79: the GPU has fallen off the bus`. `messages` are the site's."""
    if is_message(event.kind) and (text := message_table.explain(event.kind, event.text or "", tuple(messages))):
        return text
    label, description = kind_of(event.kind).label, meaning_of(event).description
    number = "" if event.code is None else f" {event.code}"
    return f"{label}{number}: {description}" if label else description


def first_repair(event: Event) -> FirstRepair:
    return meaning_of(event).first_repair


def is_recovery_code(kind: str, code: int | None) -> bool:
    """Whether the driver uses this code to ask for a repair and to withdraw that request. The text says which."""
    return code is not None and code == kind_of(kind).recovery_code


def is_recovery(event: Event) -> bool:
    """Whether the driver says that the GPU needs no repair any more."""
    return is_recovery_code(event.kind, event.code) and meaning_of(event).event_class is EventClass.BENIGN


def code_of(event: Event) -> Code | None:
    """What the codes in a policy are matched against."""
    kind = kind_of(event.kind)
    return (kind.name, event.code) if kind.codes and event.code is not None else kind.same_as


def lookup(kind: str, code: int) -> Meaning | None:
    """The meaning of a code when its event has no text, or None if the code is not listed."""
    if is_message(kind):
        return message_table.builtin_meanings().get(kind)
    codes = kind_of(kind).codes
    return codes().get(code) if codes else None


def depends_on_text(kind: str, code: int | None) -> bool:
    return kind_of(kind).depends_on_text(code)
