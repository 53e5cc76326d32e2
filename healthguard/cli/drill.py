"""`healthguard drill`. The controller runs the drill; this only starts it, waits, and prints the record."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from healthguard.cli.explain import wrap
from healthguard.cli.operate import Reason, local_user
from healthguard.model.errors import UserError
from healthguard.model.text import plural
from healthguard.terminal.options import DEFAULT_CONTROLLER, CaFile, ControllerUrl, Json, TokenFile, print_json

if TYPE_CHECKING:
    from healthguard.model.drill import Drill, Trial

ASK_EVERY = 0.25
_UNSENT = {
    "no_route": "NO ROUTE: nobody is told",
    "info": "info: nobody is told",
    "dry_run": "dry run: nobody is told",
    "not_covered": "the rule does not cover this node",
}


def drill(
    rules: Annotated[
        list[str] | None, typer.Option("--rule", metavar="NAME", help="Only this rule. May be repeated.")
    ] = None,
    node: Annotated[str | None, typer.Option(metavar="NAME", help="Take the routes that this node would.")] = None,
    lasting: Annotated[str, typer.Option("--for", metavar="2m", help="Leave the tests open this long.")] = "0",
    gap: Annotated[str | None, typer.Option(metavar="2s", help="Between two messages to one notifier.")] = None,
    reason: Reason = "",
    controller: ControllerUrl = DEFAULT_CONTROLLER,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
    as_json: Json = False,
) -> None:
    """Send each rule through its real routes, marked as a test."""
    import time

    import msgspec

    from healthguard.model.drill import DEFAULT_GAP, DrillRequest

    seconds, apart = _seconds("--for", lasting), DEFAULT_GAP if gap is None else _seconds("--gap", gap)
    request = DrillRequest(rules=rules or [], node=node, seconds=seconds, gap=apart, reason=reason, user=local_user())
    try:
        record = _ask(controller, token_file, ca_file, "/v1/drill", msgspec.json.encode(request))
    except UnicodeEncodeError:
        raise UserError("the arguments are not valid UTF-8") from None
    if not as_json:
        tests = sum(trial.outcome != "outside_hours" for rule in record.rules for trial in rule.trials)
        print(f"Sending {plural(tests, 'test')}. The controller resolves them even if you leave.", file=sys.stderr)
    while record.finished is None:
        time.sleep(ASK_EVERY)
        try:
            record = _ask(controller, token_file, ca_file, f"/v1/drill/{record.id}")
        except UserError as error:
            raise UserError(f"{error}\nThe tests that were sent are resolved once the controller runs.") from None
    print_json(record) if as_json else print(*_lines(record), sep="\n")
    if not record.ok:
        raise typer.Exit(1)


def _seconds(option: str, text: str) -> float:
    from healthguard.model.durations import parse_duration

    try:
        return parse_duration(text)
    except ValueError as error:
        raise UserError(f"{option}: {error}") from None


def _ask(
    controller: list[str], token_file: Path | None, ca_file: Path | None, path: str, posted: bytes | None = None
) -> "Drill":
    import msgspec

    from healthguard.model.drill import Drill
    from healthguard.terminal.client import ask

    try:
        return msgspec.json.decode(ask(controller, token_file, path, posted, ca_file), type=Drill)
    except msgspec.DecodeError as error:
        raise UserError(f"the answer from {', '.join(controller)} is not a healthguard controller's: {error}") from None


def _lines(record: "Drill") -> Iterator[str]:
    from healthguard.model.text import utc

    on = f", as {record.node}" if record.node else ""
    yield wrap(f"Drill {record.id} of {record.cluster} by {record.who}{on}, {utc(record.started)} UTC", "", 0)
    yield ""
    width = min(32, max((len(rule.rule) for rule in record.rules), default=0))
    for rule in record.rules:
        lead = f"{'ok' if rule.ok else 'FAIL':<4}  {rule.rule:<{width}}  {rule.severity:<6}  "
        for text in [_trial(trial) for trial in rule.trials] or [_UNSENT[rule.verdict]]:
            yield wrap(text, lead)
            lead = " " * len(lead)
    yield ""
    if any(trial.some_nodes for rule in record.rules for trial in rule.trials):
        yield "* Only for some nodes or teams. --node shows what one node's faults reach."
    failed = sum(not rule.ok for rule in record.rules)
    reached = sum(any(trial.outcome == "delivered" for trial in rule.trials) for rule in record.rules)
    counts = f"{reached} of {plural(len(record.rules), 'rule')} reached someone"
    yield f"FAILED for {plural(failed, 'rule')}; {counts}." if failed else f"Passed: {counts}."


def _trial(trial: "Trial") -> str:
    from healthguard.model.text import utc

    if trial.outcome == "outside_hours":
        text = "outside its hours" + (f", until {utc(trial.opens)[:-3]} UTC" if trial.opens else "")
    elif trial.outcome == "delivered":
        text = "delivered" + (f", NOT RESOLVED: {trial.resolve_error}" if trial.resolve_error else "")
    else:
        text = f"{trial.outcome.upper()}: {trial.cause}"
    return f"{trial.channel}{'*' if trial.some_nodes else ''}: {text}"
