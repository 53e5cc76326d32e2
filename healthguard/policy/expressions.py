"""The tree of a checked `when` condition."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from healthguard.model.signals import Signal
from healthguard.model.text import format_duration

Function = Literal["increase", "rate", "avg", "min", "max", "slope"]
Grouping = Literal["job", "node", "model"]


class _Term:
    @cached_property
    def key(self) -> str:
        """A text that is the same for equal terms. It is much faster to look up than the tree."""
        return sys.intern(repr(self))


@dataclass(frozen=True)
class Number:
    value: float

    def __str__(self) -> str:
        return f"{self.value:.12g}"


@dataclass(frozen=True)
class Read(_Term):
    """A signal's current value."""

    signal: Signal

    def __str__(self) -> str:
        return self.signal.name


@dataclass(frozen=True)
class Window(_Term):
    """`increase` and `rate` take counters; the others take any other signal."""

    function: Function
    signal: Signal
    seconds: float

    def __str__(self) -> str:
        return f"{self.function}({self.signal.name}[{format_duration(self.seconds)}])"


@dataclass(frozen=True)
class Arithmetic:
    operator: Literal["+", "-", "*", "/"]
    left: Value
    right: Value

    def __str__(self) -> str:
        return f"{_grouped(self.left)} {self.operator} {_grouped(self.right)}"


@dataclass(frozen=True)
class Comparison:
    """A 0-or-1 value that stands alone as a condition is compiled to `value > 0`."""

    operator: Literal["<", "<=", ">", ">=", "==", "!="]
    left: Value
    right: Value

    def __str__(self) -> str:
        return f"{self.left} {self.operator} {self.right}"


@dataclass(frozen=True)
class Logic:
    operator: Literal["and", "or"]
    left: Condition
    right: Condition

    def __str__(self) -> str:
        return f"{_grouped(self.left)} {self.operator} {_grouped(self.right)}"


@dataclass(frozen=True)
class Not:
    operand: Condition

    def __str__(self) -> str:
        return f"not {_grouped(self.operand)}"


@dataclass(frozen=True)
class OfJob(_Term):
    """A job's signal or window, read from a GPU that it holds."""

    value: Read | Window

    def __str__(self) -> str:
        return f"job.{self.value}" if isinstance(self.value, Read) else str(self.value).replace("(", "(job.", 1)


@dataclass(frozen=True)
class Peers(_Term):
    """The median of a value over a GPU's group."""

    value: Value
    by: Grouping

    def __str__(self) -> str:
        return f"median({self.value} by {self.by})"


@dataclass(frozen=True)
class Aggregate(_Term):
    """A value over a job's GPUs."""

    function: Literal["mean", "sum", "median"]
    value: Value

    def __str__(self) -> str:
        return f"{self.function}({self.value})"


@dataclass(frozen=True)
class Quantifier(_Term):
    """A condition over a job's GPUs."""

    function: Literal["all", "any"]
    condition: Condition

    def __str__(self) -> str:
        return f"{self.function}({self.condition})"


@dataclass(frozen=True)
class Default(_Term):
    """A value that some sources lack, and the value to use where it is unknown."""

    value: Value
    fallback: Value

    def __str__(self) -> str:
        return f"default({self.value}, {self.fallback})"


@dataclass(frozen=True)
class Held(_Term):
    """For how many seconds the rule's condition has held. Only a summary can read it."""

    def __str__(self) -> str:
        return "held"


Value = Number | Read | Window | Arithmetic | OfJob | Peers | Aggregate | Default | Held
Condition = Comparison | Logic | Not | Quantifier
Term = Read | Window | OfJob | Peers | Aggregate | Quantifier | Default | Held
"""The parts of a tree that the rule engine reads for a row. The other parts only combine these."""


def _grouped(tree: Value | Condition) -> str:
    return f"({tree})" if isinstance(tree, Arithmetic | Logic) else str(tree)


def terms(tree: Value | Condition) -> Iterator[Term]:
    """The outermost terms, from left to right."""
    if isinstance(tree, Not):
        yield from terms(tree.operand)
    elif isinstance(tree, Arithmetic | Comparison | Logic):
        yield from terms(tree.left)
        yield from terms(tree.right)
    elif not isinstance(tree, Number):
        yield tree


def inputs(tree: Value | Condition, optional: bool = False) -> Iterator[Read | Window]:
    """The signals and windows that the tree needs, in any scope, from left to right.

    With `optional`, also those that it reads and has a default for.
    """
    for term in terms(tree):
        if isinstance(term, Read | Window):
            yield term
        elif isinstance(term, Default):
            if optional:
                yield from inputs(term.value, optional)
            yield from inputs(term.fallback, optional)
        elif not isinstance(term, Held):
            yield from inputs(term.condition if isinstance(term, Quantifier) else term.value, optional)
