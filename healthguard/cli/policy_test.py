"""`healthguard policy test`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from healthguard.model.errors import InputError, Problem
from healthguard.terminal.options import Json, OptionalConfig, print_json


def run_policy_tests(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="*.test.yaml files, or folders with some.")],
    policy: Annotated[
        list[str] | None,
        typer.Option(metavar="P", help="Test this policy, not the one beside the tests. May be repeated."),
    ] = None,
    config: OptionalConfig = None,
    run: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Only tests whose name contains this. May be repeated.")
    ] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write JUnit XML.")] = None,
    require_coverage: Annotated[
        bool, typer.Option("--require-coverage", help="Fail if a rule has no test in which it fires.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Run unit tests of policies, on a virtual clock."""
    from healthguard.config.settings import load_config
    from healthguard.tools.policy_test.output import as_junit, as_text
    from healthguard.tools.policy_test.run import run_tests

    result = run_tests(paths, policy or (), load_config(config) if config else None, run or (), require_coverage)
    if as_json:
        print_json(result)
    else:
        for problem in result.errors:
            print(problem, file=sys.stderr)
        for line in as_text(result):
            print(line)
    if junit:
        try:
            junit.parent.mkdir(parents=True, exist_ok=True)
            junit.write_bytes(as_junit(result))
        except OSError as error:
            raise InputError(Problem(str(junit), None, f"cannot write it: {str(error.strerror).lower()}")) from None
    raise typer.Exit(0 if result.ok else 1)
