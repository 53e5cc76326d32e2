"""YAML text to a checked pydantic model, with every mistake reported at once. It reads no files."""

from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from healthguard.model.errors import InputError, Problem
from healthguard.yamlconf.coercion import Coercer
from healthguard.yamlconf.errors import Mistake, explain
from healthguard.yamlconf.tree import Node, parse

M = TypeVar("M", bound=BaseModel)


def load_document(text: str, file: str, model: type[M], folder: Path | None = None) -> M:
    """Raises InputError with all the mistakes. `file` is for messages; a `RelativePath` starts at `folder`."""
    top, problems = parse(text, file)
    document, mistakes = validate(top, model, folder)
    problems += [Problem(file, mistake.line, mistake.cause) for mistake in mistakes]
    if problems or document is None:
        raise InputError(*in_order(problems))
    return document


def validate(node: Node, model: type[M], folder: Path | None = None) -> tuple[M | None, list[Mistake]]:
    """One part of a tree as a model, or None and its mistakes."""
    shaper = Coercer()
    data = shaper.shape(node, [model])
    mistakes = [
        Mistake(route, line, f"'{route[-1]}' has no value; give it one, remove the key, or write null to unset it")
        for route, line in shaper.blanks
    ]
    try:
        document = model.model_validate(data, context={"folder": folder or Path()})
    except ValidationError as error:
        return None, mistakes + explain(error.errors(include_url=False), node, shaper)
    return None if mistakes else document, mistakes


def in_order(problems: Iterable[Problem]) -> list[Problem]:
    """Each problem once: files in the order in which they first appear, then by line."""
    unique = list(dict.fromkeys(problems))
    files = {file: rank for rank, file in enumerate(dict.fromkeys(problem.file for problem in unique))}
    return sorted(unique, key=lambda problem: (files[problem.file], problem.line or 0))
