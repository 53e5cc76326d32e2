"""Finding and lifting every mark of ours in a scheduler, with no findings to go by."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct


class Marked(Struct, frozen=True):
    node: str
    marks: tuple[str, ...]
    """In words."""
    cluster: str | None
    """None if no readable mark names one."""


class MarkCleaner(Protocol):
    """Its methods raise UserError when the scheduler cannot be read."""

    async def controllers(self) -> list[str]:
        """The controllers that the scheduler itself is running, in words."""

    async def find(self) -> list[Marked]:
        """Among all nodes, managed or not."""

    async def lift(self, nodes: Sequence[str]) -> dict[str, str]:
        """For nodes from the last `find`. Returns the causes of failures; only another `find` tells what is left."""

    async def close(self) -> None: ...
