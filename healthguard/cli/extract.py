"""`healthguard policy extract`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from healthguard.model.errors import UserError, did_you_mean
from healthguard.terminal.options import Json, OptionalConfig, Policies, print_json


def extract(
    recording: Annotated[str, typer.Argument(help="A recording, or a folder of them; - is stdin.")],
    start: Annotated[
        str | None, typer.Option("--from", metavar="WHEN", help="How long ago, a date or a time. Default: the start.")
    ] = None,
    end: Annotated[str | None, typer.Option("--to", metavar="WHEN", help="Likewise. Default: the end.")] = None,
    nodes: Annotated[str | None, typer.Option("--nodes", metavar="NODES", help="A hostlist. Default: all.")] = None,
    rule: Annotated[
        list[str] | None, typer.Option("--rule", metavar="NAME", help="Test only this rule. May be repeated.")
    ] = None,
    name: Annotated[str | None, typer.Option("--name", metavar="TEXT", help="The test's name.")] = None,
    output: Annotated[Path | None, typer.Option("--output", metavar="FILE", help="A new *.test.yaml.")] = None,
    policy: Policies = None,
    config: OptionalConfig = None,
    as_json: Json = False,
) -> None:
    """Turn a stretch of a recording into a policy test."""
    from healthguard.cli.inputs import chosen_policy
    from healthguard.core.options import CoreOptions
    from healthguard.features.recording.reader import read_recording
    from healthguard.model.hosts import HostSet
    from healthguard.model.text import plural, utc
    from healthguard.tools.extract.extract import extract as make
    from healthguard.tools.extract.recording_slice import RecordingSlice

    if output and not output.name.lower().endswith((".test.yaml", ".test.yml")):
        raise UserError(f"end the name of {output} in .test.yaml, or it would be read as a policy")
    rules, settings = chosen_policy(policy, config)
    known = [one.name for one in rules.rules]
    if unknown := next((one for one in rule or () if one not in known), None):
        raise UserError(f"the policy has no rule '{unknown}'{did_you_mean(unknown, known)}")
    try:
        hosts = None if nodes is None else HostSet(nodes)
    except ValueError as error:
        raise UserError(f"--nodes: {error}") from None
    chosen = [one for one in rules.rules if not rule or one.name in rule]
    sliced = RecordingSlice(rules, chosen, settings.options() if settings else CoreOptions(), _span(start, end), hosts)
    sliced.take(entry for _, entry in read_recording(recording, sliced.wanted_from))
    entries, folder = (settings.file.policies, settings.folder) if settings and not policy else (policy, Path())
    policies = [_seen_from(output, folder, entry) for entry in entries or ["builtin"]]
    result = make(sliced, name or f"{nodes or 'the fleet'} from {utc(sliced.start)} UTC", policies)
    if output:
        _write(output, result.yaml)
    for warning in result.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if as_json:
        print_json(result)
    elif output:
        print(f"Wrote {output}, with {plural(result.findings, 'finding')}. Check that it expects what should happen.")
    else:
        print(result.yaml, end="")


def _span(start: str | None, end: str | None) -> tuple[float, float]:
    import math
    import time

    from healthguard.model.durations import read_moment

    now = time.time()
    first = 0.0 if start is None else read_moment("--from", start, now)
    last = math.inf if end is None else read_moment("--to", end, now)
    if last <= first:
        raise UserError("--to must be later than --from")
    return first, last


def _seen_from(output: Path | None, folder: Path, entry: str) -> str:
    """A test's paths start at its file, which is not known when it is printed."""
    import os

    if entry == "builtin":
        return entry
    path = os.path.realpath(folder / os.path.expanduser(entry))
    return os.path.relpath(path, os.path.realpath(output.parent)) if output else path


def _write(output: Path, text: str) -> None:
    try:
        with output.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UserError(f"cannot write {output}: {str(error.strerror).lower()}") from None
