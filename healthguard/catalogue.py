"""The catalogue of events: every kind, and what each event means.

The core, the policy compiler, the agent and the tools ask here, so that none of them knows a kind by its name. A kind
that belongs to a GPU vendor is listed in that vendor's folder, and any other kind is a row of `_HOST_KINDS`.
Each event is judged alone. A policy says what repeats and combinations mean.
"""

from collections.abc import Mapping

from healthguard.model.events import Effect, EventClass, EventKind, FirstRepair, Meaning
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


def kind_of(name: str) -> EventKind:
    """A newer agent can send a kind that is not listed here. Its events are only recorded."""
    return KINDS.get(name) or _no_fault(name, Effect.NONE)


def meaning_of(event: Event) -> Meaning:
    meaning = kind_of(event.kind).meaning
    return meaning if isinstance(meaning, Meaning) else meaning(event)


def classify(event: Event, moved: Mapping[Code, EventClass] | None = None) -> EventClass:
    """The class of an event. `moved` holds the codes that a policy has moved to another class.

    A moved code has its new class whatever its text says, except that a recovery is never a fault.
    """
    if moved and (code := code_of(event)) and code in moved and not is_recovery(event):
        return moved[code]
    return meaning_of(event).event_class


def describe(event: Event) -> str:
    """One short line for a person, such as `Xid 79: the GPU has fallen off the bus`."""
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
    codes = kind_of(kind).codes
    return codes().get(code) if codes else None


def depends_on_text(kind: str, code: int | None) -> bool:
    return kind_of(kind).depends_on_text(code)
