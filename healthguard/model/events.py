"""The types that describe a kind of event. The kinds themselves are listed in `healthguard.catalogue`."""

import re
from collections.abc import Callable, Mapping
from enum import Enum, StrEnum, auto

from msgspec import Struct, field

from healthguard.model.report import Event, normal_pci


class EventClass(StrEnum):
    FATAL = "fatal"
    DEGRADING = "degrading"
    APPLICATION = "application"
    BENIGN = "benign"
    UNKNOWN = "unknown"


class FirstRepair(StrEnum):
    """The first repair step to try."""

    NONE = "none"
    RESET = "reset"
    REBOOT = "reboot"


class Meaning(Struct, frozen=True):
    """What an event means: how bad it is, what to try first, and a few words for a person."""

    event_class: EventClass
    first_repair: FirstRepair
    description: str

    @classmethod
    def from_row(cls, row: Mapping[str, str]) -> "Meaning":
        """Reads a row of one of the vendors' CSV tables."""
        return cls(EventClass(row["class"]), FirstRepair(row["remedy"]), row["meaning"])


UNLISTED = Meaning(EventClass.UNKNOWN, FirstRepair.NONE, "an error that is not in the catalogue")


class KernelMessage(Struct, frozen=True):
    """A site's entry in the table of kernel messages. The policy gives its class, and agents get it in a directive."""

    kind: str = field(name="kind")
    patterns: tuple[str, ...] = field(default=(), name="patterns")
    explanation: str = field(default="", name="explanation")


class Effect(Enum):
    """What the core does with an event."""

    FAULT = auto()
    """The policy's rules judge it."""
    GPU_RESET = auto()
    """It counts as a repair of its GPU."""
    DRIVER_RELOAD = auto()
    """The node gets the same grace period as after a boot."""
    NONE = auto()
    """It is only recorded."""


class DeviceType(Enum):
    """What an event's address names. Rules judge an event that is not about a GPU as an event of its node."""

    GPU = auto()
    PORT = auto()
    NONE = auto()


def kernel_pattern(text: str) -> re.Pattern[str]:
    """Compiles a pattern in which a space is any run of white space, and <PCI> is an address in the group `pci`."""
    address = r"(?:PCI:)?(?P<pci>[0-9a-fA-F]{1,8}(?::[0-9a-fA-F]{1,2}){1,2}(?:\.[0-7])?)"
    return re.compile(text.replace("<PCI>", address).replace(" ", r"\s++"), re.ASCII)


def pci_in(found: re.Match[str]) -> str | None:
    """The address that a `kernel_pattern` has matched, if any."""
    address = found["pci"] if "pci" in found.re.groupindex else None
    return normal_pci(address) if address else None


class EventKind(Struct, frozen=True, kw_only=True):
    """All that healthguard knows about one value of `Event.kind`. Other code reads these fields, never the name."""

    name: str
    meaning: Meaning | Callable[[Event], Meaning]
    """One meaning for all its events, or a function that finds it from an event's code and text."""
    effect: Effect = Effect.FAULT
    device: DeviceType = DeviceType.GPU
    log_prefixes: tuple[str, ...] = ()
    """The words that its kernel messages can start with. Other messages are skipped without trying `log_pattern`."""
    log_pattern: re.Pattern[str] | None = None
    """Matches its kernel messages from their first character. A vendor's `KernelParser` can find them instead."""
    label: str | None = None
    """What goes before the code and the description, as `Xid` does in `Xid 79: ...`."""
    title: str | None = None
    """Its name in a ticket. The default is `name`, with spaces for underscores."""
    codes: Callable[[], Mapping[int, Meaning]] | None = None
    """Loads the table of a kind whose events have a code. A policy can name those codes."""
    same_as: tuple[str, int] | None = None
    """The kind and code that it counts as when a policy names codes."""
    depends_on_text: Callable[[int | None], bool] = lambda code: False
    """Whether the class of an event with this code can depend on the event's text."""
    recovery_code: int | None = None
    """The code with which the driver asks for a repair. A benign event with this code withdraws the request."""
    has_gauge: bool = False
    """Exporters also report these events, through `Gpu.last_xid` and `Gpu.xid_counts`, so one can arrive twice."""
    undated: str | None = None
    """It is an event of this other kind whose time is not known. It has that one's class, but is never fatal."""
    of_host: bool = False
    """It is no fault of a GPU, so the classes in a rule's `xid` do not select it."""

    @property
    def is_fault(self) -> bool:
        return self.effect is Effect.FAULT
