"""The outcome of a run. As JSON, it is the output of `policy test --json`."""

from msgspec import Struct

from healthguard.model.errors import Problem


class Failure(Struct):
    line: int
    at: float
    """Seconds from the start of the test."""
    kind: str
    """The expectation's key."""
    expected: list[str]
    actual: list[str]
    why: list[str]


class CaseResult(Struct):
    file: str
    line: int
    name: str
    policies: tuple[str, ...]
    passed: bool
    failures: list[Failure]
    seconds: float


class RuleCoverage(Struct):
    rule: str
    files: tuple[str, ...]
    fires: int = 0
    """Tests that expect a finding of it."""
    quiet: int = 0
    """Tests that expect it to stay quiet."""


class PolicyTestResult(Struct):
    ok: bool
    passed: int
    failed: int
    tests: list[CaseResult]
    errors: list[Problem]
    uncovered: list[str]
    """The rules that no test expects to fire."""
    coverage: list[RuleCoverage]
    untested_files: list[str]
    """Policy files under the paths that no test file uses."""
