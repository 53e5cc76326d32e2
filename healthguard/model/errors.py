"""Errors that are the user's to fix. The command line prints them without a traceback."""

from collections.abc import Iterable

from msgspec import Struct


class UserError(Exception):
    """Its text says what is wrong, and can be shown as it is."""


class Problem(Struct, frozen=True):
    """One error in one input file. `policy lint --json` and `policy test --json` print these fields."""

    file: str
    line: int | None
    cause: str

    def __str__(self) -> str:
        where = self.file if self.line is None else f"{self.file}:{self.line}"
        return f"{where}: {self.cause}"


class InputError(UserError):
    """One or more errors in input files."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__("\n".join(map(str, problems)))
        self.problems = problems


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A suffix for an error message that offers the nearest valid name, or nothing when none is near."""
    from difflib import get_close_matches

    by_lower = {choice.lower(): choice for choice in choices}
    near = get_close_matches(word.lower(), by_lower, n=1, cutoff=0.5)
    return f"; did you mean '{by_lower[near[0]]}'?" if near else ""
