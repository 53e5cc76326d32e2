"""YAML text to a checked pydantic model, with every error reported at once. It reads no files."""

from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from healthguard.model.errors import InputError, Problem
from healthguard.yamlconf.coercion import Coercer
from healthguard.yamlconf.errors import SchemaViolation, explain
from healthguard.yamlconf.tree import YamlNode, parse

M = TypeVar("M", bound=BaseModel)


def load_document(text: str, file: str, model: type[M], folder: Path | None = None) -> M:
    """Raises InputError with all errors. `file` is for messages; a `RelativePath` starts at `folder`."""
    top, problems = parse(text, file)
    document, violations = validate(top, model, folder)
    problems += [Problem(file, violation.line, violation.message) for violation in violations]
    if problems or document is None:
        raise InputError(*in_order(problems))
    return document


def validate(node: YamlNode, model: type[M], folder: Path | None = None) -> tuple[M | None, list[SchemaViolation]]:
    """One part of a tree as a model, or None and what is wrong with it."""
    coercer = Coercer()
    data = coercer.coerce(node, [model])
    violations = [
        SchemaViolation(
            path, line, f"'{path[-1]}' has no value; give it one, remove the key, or write null to unset it"
        )
        for path, line in coercer.blanks
    ]
    try:
        document = model.model_validate(data, context={"folder": folder or Path()})
    except ValidationError as error:
        return None, violations + explain(error.errors(include_url=False), node, coercer)
    return None if violations else document, violations


def in_order(problems: Iterable[Problem]) -> list[Problem]:
    """Each problem once: files in the order in which they first appear, then by line."""
    unique = list(dict.fromkeys(problems))
    files = {file: rank for rank, file in enumerate(dict.fromkeys(problem.file for problem in unique))}
    return sorted(unique, key=lambda problem: (files[problem.file], problem.line or 0))
