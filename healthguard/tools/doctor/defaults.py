"""Recommends the defaults of version 2 to a configuration of version 1."""

import json
from collections.abc import Iterator

from healthguard.config.settings import Config
from healthguard.config.versions import left_out
from healthguard.model.checkup import DoctorProblem, Level


def check_defaults(config: Config) -> Iterator[DoctorProblem]:
    """A key that the file gives is someone's choice, and gets no note."""
    for default in left_out(config.file):
        value = json.dumps(default.value).strip('"')
        summary = f"{default.key} has the default of version 1, so {default.risk}"
        yield DoctorProblem(Level.NOTE, "version", summary, f"set {default.key} to `{value}`, or write `version: 2`")
