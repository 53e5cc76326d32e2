"""Compiles a `when` text into a tree. It checks that each name is known, and that each function suits its signal.

Units are checked only where a signal, or its `avg`, `min` or `max`, is compared with a constant. Arithmetic on a signal
gives a number without a unit, so `util * 100 > 80` is accepted.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, Literal, cast, get_args

from lark import Token, Tree

from healthguard.model.errors import did_you_mean
from healthguard.model.signals import FAMILIES, Registry, Scope, Signal, Unit
from healthguard.policy.expressions import (
    Aggregate,
    Arithmetic,
    Comparison,
    Condition,
    Default,
    Function,
    Grouping,
    Held,
    Logic,
    Not,
    Number,
    OfJob,
    Peers,
    Quantifier,
    Read,
    Value,
    Window,
    inputs,
    terms,
)
from healthguard.policy.grammar import ExpressionError, parse
from healthguard.yamlconf.fields import read_duration

MAX_DEPTH = 64
MAX_WINDOW = 7 * 86400.0
FUNCTIONS: tuple[Function, ...] = get_args(Function)
GROUPINGS: tuple[Grouping, ...] = get_args(Grouping)
_QUANTIFIERS = ("all", "any")
_AGGREGATES = ("mean", "sum", "median")
_JOB = "job."
_FOR_COUNTERS = ("increase", "rate")
_ARITHMETIC: dict[str, Callable[[float, float], float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
}
_CONDITIONS = ("either", "both", "inverse", "comparison")


def compile_condition(text: str, scope: Scope, registry: Registry) -> Condition:
    """Raises ExpressionError with an error for each part that is wrong."""
    condition = _Checker(scope, registry).condition(parse(text), 0)
    if _can_be_without_data(condition):
        raise ExpressionError("the defaults alone could decide this, with no data; add a signal that has no default")
    return condition


def _can_be_without_data(condition: Condition, truth: bool = True) -> bool:
    """Whether the condition might come out as `truth` when every signal is unknown."""
    if isinstance(condition, Not):
        return _can_be_without_data(condition.operand, not truth)
    if isinstance(condition, Logic):
        sides = (_can_be_without_data(side, truth) for side in (condition.left, condition.right))
        return all(sides) if (condition.operator == "and") == truth else any(sides)
    return not any(inputs(condition))


def compile_value(text: str, scope: Scope, registry: Registry) -> Value:
    """A value in a summary, which may read `held`. Raises ExpressionError."""
    return _Checker(scope, registry, held=True).value(parse(text), 0)


def constant(value: Value) -> float | None:
    """The result of a value that reads no signal. None for any other value."""
    if isinstance(value, Number):
        return value.value
    if isinstance(value, Arithmetic):
        left, right = constant(value.left), constant(value.right)
        if left is not None and right is not None:
            return _ARITHMETIC[value.operator](left, right)
    return None


def measured(value: Value) -> Signal | None:
    """The signal whose unit and range the value has."""
    if isinstance(value, OfJob | Peers | Default) or (isinstance(value, Aggregate) and value.function != "sum"):
        return measured(value.value)
    if isinstance(value, Read) or (isinstance(value, Window) and value.function in ("avg", "min", "max")):
        return value.signal
    return None


def _is_flag(value: Value) -> bool:
    """Whether it is 0 or 1, and never anything in between."""
    if isinstance(value, OfJob):
        return _is_flag(value.value)
    if isinstance(value, Default):
        return _is_flag(value.value) and (_is_flag(value.fallback) or constant(value.fallback) in (0, 1))
    plain = isinstance(value, Read) or (isinstance(value, Window) and value.function != "avg")
    signal = measured(value)
    return plain and signal is not None and signal.unit is Unit.FLAG


def _called(tree: Tree[Any]) -> str:
    return str(tree.children[0]).lower() if tree.data in ("call", "grouped") else ""


def _pair(check: Callable[[Any, int], Any], left: Any, right: Any, depth: int) -> list[Any]:
    """Checks both sides, so that an error in one does not hide an error in the other."""
    checked, errors = [], list[str]()
    for side in (left, right):
        try:
            checked.append(check(side, depth + 1))
        except ExpressionError as error:
            errors += error.errors
    if errors:
        raise ExpressionError(*dict.fromkeys(errors))
    return checked


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ExpressionError(f"the condition is nested more than {MAX_DEPTH} deep; split the rule")


def _check_range(value: Value, other: Value) -> None:
    signal, limit = measured(value), constant(other)
    if signal is None or limit is None or signal.unit not in (Unit.RATIO, Unit.FLAG) or 0 <= limit <= 1:
        return
    if _is_flag(value):
        raise ExpressionError(f"{value} is 0 or 1, so it cannot be compared with {limit:g}")
    hint = f"; for {limit:g}% write {limit / 100:g}" if 1 < limit <= 100 else ""
    raise ExpressionError(f"{value} is a ratio from 0 to 1, so it cannot be compared with {limit:g}{hint}")


def _of_gpus(function: str, value: Value) -> Value:
    if not any(part.signal.scope is Scope.GPU for part in inputs(value, optional=True)):
        raise ExpressionError(f"{function} needs a value that reads a GPU's signal")
    return value


class _Checker:
    def __init__(self, scope: Scope, registry: Registry, held: bool = False, inside: str = "") -> None:
        """`inside` is the function over several GPUs whose argument is being checked."""
        self._scope, self._held, self._inside = scope, held, inside
        self._registry = registry

    def condition(self, tree: Tree[Any], depth: int) -> Condition:
        _check_depth(depth)
        if tree.data in ("either", "both"):
            left, right = _pair(self.condition, tree.children[0], tree.children[1], depth)
            return Logic("or" if tree.data == "either" else "and", left, right)
        if tree.data == "inverse":
            return Not(self.condition(tree.children[0], depth + 1))
        if tree.data == "comparison":
            return self._comparison(tree.children, depth)
        if tree.data == "call" and (function := _called(tree)) in _QUANTIFIERS:
            inner = self._over_job(function, tree.children[1]).condition(tree.children[1], depth + 1)
            return Quantifier(cast(Literal["all", "any"], function), inner)
        value = self.value(tree, depth)
        if _is_flag(value):
            return Comparison(">", value, Number(0.0))
        if not isinstance(value, Number | Arithmetic):
            raise ExpressionError(f"{value} is a number, not a condition; compare it, as in '{value} > ...'")
        raise ExpressionError("this gives a number, not a condition; compare a signal with <, <=, >, >=, == or !=")

    def _comparison(self, parts: list[Any], depth: int) -> Comparison:
        if len(parts) > 3:
            raise ExpressionError("comparisons cannot be chained; write 'a < b and b < c'")
        left, right = _pair(self.value, parts[0], parts[2], depth)
        if constant(left) is not None and constant(right) is not None:
            raise ExpressionError("this comparison reads no signal, so it is the same for the whole fleet")
        _check_range(left, right)
        _check_range(right, left)
        return Comparison(parts[1].value, left, right)

    def value(self, tree: Tree[Any], depth: int) -> Value:
        _check_depth(depth)
        parts: list[Any] = tree.children
        if tree.data in _CONDITIONS or (tree.data == "call" and _called(tree) in _QUANTIFIERS):
            raise ExpressionError("a condition cannot be used as a number; join conditions with 'and' or 'or'")
        if tree.data == "number":
            return self._finite(Number(float(parts[0])))
        if tree.data == "signal":
            held = self._held and parts[0].lower() == "held"
            return Held() if held else self._placed(Read(self._signal(parts[0].value)))
        if tree.data == "default":
            return self._default(parts[0], parts[1], depth)
        if tree.data == "grouped":
            return self._peers(_called(tree), parts[1], parts[2].lower(), depth)
        if _called(tree) in _AGGREGATES:
            return self._aggregate(_called(tree), parts[1], depth)
        if tree.data == "ranged":
            function = "increase" if self._signal(parts[0].value).unit is Unit.COUNTER else "avg"
            raise ExpressionError(f"a window needs a function, as in {function}({parts[0]}{parts[1]})")
        if tree.data == "call":
            return self._placed(self._window(parts[0], parts[1]))
        if tree.data == "signed":
            inner = self.value(parts[1], depth + 1)
            if parts[0] == "+":
                return inner
            return Number(-inner.value) if isinstance(inner, Number) else Arithmetic("-", Number(0.0), inner)
        left, right = _pair(self.value, parts[0], parts[2], depth)
        if parts[1] == "/" and constant(right) == 0:
            raise ExpressionError("this divides by zero")
        return self._finite(Arithmetic(parts[1].value, left, right))

    def _default(self, first: Tree[Any], second: Tree[Any], depth: int) -> Default:
        value, fallback = _pair(self.value, first, second, depth)
        if constant(value) is not None:
            raise ExpressionError("the first value of default must read a signal, as in default(temperature_limit, 96)")
        if any(isinstance(term, Peers | Aggregate | Held) for side in (value, fallback) for term in terms(side)):
            raise ExpressionError("default takes signals, windows and numbers; put it inside a mean, sum or median")
        _check_range(value, fallback)
        return Default(value, fallback)

    def _placed(self, value: Read | Window) -> Value:
        return value if value.signal.scope is self._scope else OfJob(value)

    def _over_job(self, function: str, argument: Tree[Any] | None) -> "_Checker":
        """The checker for the argument of a function over a job's GPUs."""
        if self._inside:
            raise ExpressionError(f"{function}(...) cannot be used inside {self._inside}(...), which takes one GPU")
        if self._scope is not Scope.JOB:
            hints = {
                "median": ", or a group, as in median(util by job)",
                "mean": "; a mean over time is avg(SIGNAL[10m])",
            }
            raise ExpressionError(f"{function} goes over a job's GPUs; it needs 'scope: job'{hints.get(function, '')}")
        if argument is None:
            example = "util > 0.9" if function in _QUANTIFIERS else "util"
            raise ExpressionError(f"{function} needs an argument, as in {function}({example})")
        return _Checker(Scope.GPU, self._registry, inside=function)

    def _aggregate(self, function: str, argument: Tree[Any], depth: int) -> Aggregate:
        value = self._over_job(function, argument).value(argument, depth + 1)
        return Aggregate(cast(Literal["mean", "sum", "median"], function), _of_gpus(function, value))

    def _peers(self, function: str, argument: Tree[Any], by: str, depth: int) -> Peers:
        if function != "median":
            raise ExpressionError(f"only median takes 'by', and {function} does not")
        if by not in GROUPINGS:
            raise ExpressionError(f"peers are grouped by job, node or model, not '{by}'{did_you_mean(by, GROUPINGS)}")
        if self._scope is not Scope.GPU:
            hint = "; over a job's GPUs, write median(VALUE)" if self._scope is Scope.JOB else ""
            raise ExpressionError(f"median(... by {by}) gives a GPU's peers; it needs 'scope: gpu'{hint}")
        value = _Checker(Scope.GPU, self._registry, inside=function).value(argument, depth + 1)
        if any(isinstance(term, Peers) for term in terms(value)):
            raise ExpressionError("one median(... by ...) cannot be used inside another")
        return Peers(_of_gpus(function, value), by)

    @staticmethod
    def _finite(value: Value) -> Value:
        if not math.isfinite(constant(value) or 0.0):
            raise ExpressionError("a number is too large")
        return value

    def _signal(self, name: str) -> Signal:
        spellings = (name, name.lower())
        for spelling in spellings:
            if signal := self._registry.find(self._scope, spelling):
                return signal
        if name.lower().startswith(_JOB):
            if self._scope not in (Scope.GPU, Scope.JOB):
                raise ExpressionError(f"'{name}' reads the job that holds a GPU; it needs 'scope: gpu'")
            return _Checker(Scope.JOB, self._registry)._job_signal(name[len(_JOB) :])
        for scope in Scope:
            if any(self._registry.find(scope, spelling) for spelling in spellings):
                if self._inside and scope is not Scope.JOB:
                    raise ExpressionError(f"'{name}' is a {scope} signal, and {self._inside}(...) reads GPUs")
                hint = {
                    (Scope.GPU, Scope.JOB): f", or write job.{name}",
                    (Scope.JOB, Scope.GPU): ", or all, any, mean, sum or median around it",
                }.get((self._scope, scope), "")
                if self._inside:
                    raise ExpressionError(f"'{name}' is a job signal; inside {self._inside}(...) write job.{name}")
                raise ExpressionError(
                    f"'{name}' is a {scope} signal, and this rule's scope is {self._scope}; it needs 'scope: {scope}'"
                    + hint
                )
        if name.lower() in FUNCTIONS:
            raise ExpressionError(f"'{name}' is a function; write {name}(SIGNAL[10m])")
        if name.lower() == "held":
            raise ExpressionError("'held' is only for a summary, outside any function; a condition waits with 'for'")
        if name.lower() in ("true", "false"):
            raise ExpressionError(f"'{name}' is not a signal; a flag is a condition by itself, as in 'not lost'")
        if name.lower() in ("xid", "sxid"):
            raise ExpressionError(f"'{name}' is not a signal; match events with the rule's 'xid' key")
        known = [signal.name for signal in self._registry.of(self._scope)]
        known += [prefix + name.rpartition(".")[2] for scope, prefix in FAMILIES if scope is self._scope]
        raise ExpressionError(f"unknown {self._scope} signal '{name}'{did_you_mean(name, known)}")

    def _job_signal(self, name: str) -> Signal:
        if signal := self._registry.find(Scope.JOB, name) or self._registry.find(Scope.JOB, name.lower()):
            return signal
        known = [signal.name for signal in self._registry.of(Scope.JOB)]
        raise ExpressionError(f"unknown job signal '{name}'{did_you_mean(name, known)}")

    def _window(self, name: Token, argument: Tree[Any] | None) -> Window:
        function = cast(Function, name.lower())
        if function not in FUNCTIONS:
            near = did_you_mean(function.removesuffix("_over_time"), (*FUNCTIONS, *_QUANTIFIERS, *_AGGREGATES))
            raise ExpressionError(f"unknown function '{name}'{near or '; the functions are ' + ', '.join(FUNCTIONS)}")
        if argument is None or argument.data not in ("signal", "ranged"):
            raise ExpressionError(f"{function} takes one signal and its window, as in {function}(SIGNAL[10m])")
        signal = self._signal(str(argument.children[0]))
        if argument.data == "signal":
            raise ExpressionError(f"{function} needs a window, as in {function}({signal.name}[10m])")
        if function in _FOR_COUNTERS and signal.unit is not Unit.COUNTER:
            raise ExpressionError(f"{function} takes a counter, and {signal.name} is none; use avg, min, max or slope")
        if function not in _FOR_COUNTERS and signal.unit is Unit.COUNTER:
            raise ExpressionError(f"{signal.name} is a counter, so {function} does not apply; use increase or rate")
        try:
            seconds = read_duration(str(argument.children[1])[1:-1])
        except ValueError as error:
            raise ExpressionError(f"in the window of {signal.name}, {error}") from None
        if not 1 <= seconds <= MAX_WINDOW:
            raise ExpressionError(f"the window of {signal.name} must be from 1s to 7d long")
        return Window(function, signal, seconds)
