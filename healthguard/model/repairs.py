"""What passes between the controller and an agent about repair steps and active checks.

The controller sends only a name. What the name runs is in the agent's own configuration.
"""

from enum import StrEnum
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

RESET = "reset"
REBOOT = "reboot"

Name = Annotated[str, Meta(max_length=128)]


class Offers(Struct, omit_defaults=True, frozen=True):
    """The names in an agent's configuration."""

    repairs: Annotated[tuple[Name, ...], Meta(max_length=64)] = ()
    checks: Annotated[tuple[Name, ...], Meta(max_length=64)] = ()


class Purpose(StrEnum):
    REPAIR = "repair"
    CHECK = "check"


class Task(Struct, omit_defaults=True, frozen=True):
    """One step for an agent. It runs an id at most once, and only in the boot that it was meant for."""

    id: str
    purpose: Purpose
    name: str
    boot_id: str | None = None
    gpus: tuple[str, ...] = ()
    """The sick GPUs, each by its UUID or else its PCI address."""


class Outcome(Struct, omit_defaults=True, frozen=True):
    """How a task ended. An agent repeats it in each report while the directive names the task."""

    id: Name
    ok: bool
    note: Annotated[str, Meta(max_length=2000)] = ""


class StepResult(NamedTuple):
    """Whether a repair step or an active check succeeded, and a line for a person."""

    ok: bool
    note: str
