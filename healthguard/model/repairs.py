"""What the controller and an agent tell each other about repair steps and active checks.

The controller sends only a name. The command that the name stands for is in the agent's own configuration.
"""

from enum import StrEnum
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct, field

RESET = "reset"
REBOOT = "reboot"

Name = Annotated[str, Meta(max_length=128)]


class Offers(Struct, omit_defaults=True, frozen=True):
    """The names of the repair steps and active checks in an agent's configuration."""

    repairs: Annotated[tuple[Name, ...], Meta(max_length=64)] = field(default=(), name="repairs")
    checks: Annotated[tuple[Name, ...], Meta(max_length=64)] = field(default=(), name="checks")


class Purpose(StrEnum):
    REPAIR = "repair"
    CHECK = "check"


class Task(Struct, omit_defaults=True, frozen=True):
    """One repair step or check for an agent. The agent runs each id at most once, and only in the boot `boot_id`."""

    id: str = field(name="id")
    purpose: Purpose = field(name="purpose")
    name: str = field(name="name")
    boot_id: str | None = field(default=None, name="boot_id")
    gpus: tuple[str, ...] = field(default=(), name="gpus")
    """The sick GPUs, each by its UUID or else its PCI address."""


class TaskOutcome(Struct, omit_defaults=True, frozen=True):
    """How a task ended. An agent repeats it in each report while the directive names the task."""

    id: Name = field(name="id")
    ok: bool = field(name="ok")
    note: Annotated[str, Meta(max_length=2000)] = field(default="", name="note")


class NotNow(str):
    """An error from a scheduler that has ordered nothing, and whose cause may pass. The same step is tried again."""

    __slots__ = ()


class StepResult(NamedTuple):
    """Whether a repair step or an active check succeeded, and a line for a person."""

    ok: bool
    note: str
