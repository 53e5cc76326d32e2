"""Finds the JSON documents in a tool's output, among warnings, prompts and the output of other tools."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from healthguard.model.errors import Problem

_FOLLOWS = re.compile(r'[^\S\n]*+(\[\s*+[{\]]|\{\s*+")')
_OPENS = re.compile("^" + _FOLLOWS.pattern, re.MULTILINE)
_DECODER = json.JSONDecoder(strict=False)
_MAX_BROKEN = 100


def has_json(text: str) -> bool:
    return bool(_OPENS.search(text))


def documents(text: str, mark: re.Pattern[str], file: str, problems: list[Problem]) -> Iterator[Any]:
    """Each document that starts a line and has a match for `mark`.

    A broken one is added to `problems`, and its readable start is returned too, since that part can show a fault.
    """
    opening, broken = _OPENS.search(text), 0
    while opening:
        start, problem = opening.start(1), None
        try:
            document, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            end, broken = max(error.pos, opening.end()), broken + 1
            rest = text[error.pos :].strip()
            cut = not rest or ("\n" not in rest and not rest.endswith(("}", "]")))
            problem = Problem(file, error.lineno, "the JSON is cut off" if cut else f"not valid JSON: {error.msg}")
        except (RecursionError, ValueError):
            problems.append(Problem(file, None, "its JSON is nested too deeply, or has too long a number"))
            return
        if broken > _MAX_BROKEN:
            problems.append(Problem(file, None, f"it holds more than {_MAX_BROKEN} broken JSON documents"))
            return
        if mark.search(text, start, end):
            if problem is None:
                yield document
            else:
                problems.append(problem)
                yield from _readable_start(text[start:end])
        opening = (not problem and _FOLLOWS.match(text, end)) or _OPENS.search(text, end)


def _readable_start(text: str) -> Iterator[Any]:
    from pydantic_core import from_json

    with suppress(ValueError):
        # A number at the very end may have lost digits.
        yield from_json(re.sub(r"[\x00-\x1f]", " ", text).rstrip("0123456789. ").encode(), allow_partial=True)
