"""`healthguard drill`."""

import sys
from typing import Annotated

import typer

from healthguard.model.errors import UserError
from healthguard.terminal.options import Json, Reason, Remote, duration_option, local_user, print_json, remote_options

POLL_EVERY = 0.25


@remote_options
def drill(
    rules: Annotated[
        list[str] | None, typer.Option("--rule", metavar="NAME", help="Only this rule. May be repeated.")
    ] = None,
    node: Annotated[str | None, typer.Option(metavar="NAME", help="Take the routes that this node would.")] = None,
    lasting: Annotated[str, typer.Option("--for", metavar="2m", help="Leave the tests open this long.")] = "0",
    gap: Annotated[str | None, typer.Option(metavar="2s", help="Between two messages to one notifier.")] = None,
    reason: Reason = "",
    *,
    remote: Remote,
    as_json: Json = False,
) -> None:
    """Send each rule through its real routes, marked as a test."""
    import time

    from healthguard.features.drill.schema import DEFAULT_GAP, Drill, DrillRequest
    from healthguard.features.drill.text import lines
    from healthguard.model.text import plural
    from healthguard.terminal.client import ask_for

    seconds, apart = duration_option("--for", lasting), DEFAULT_GAP if gap is None else duration_option("--gap", gap)
    request = DrillRequest(rules=rules or [], node=node, seconds=seconds, gap=apart, reason=reason, user=local_user())
    record, _ = ask_for(Drill, remote, "/v1/drill", request)
    if not as_json:
        tests = sum(test.outcome != "outside_hours" for rule in record.rules for test in rule.tests)
        print(f"Sending {plural(tests, 'test')}. The controller resolves them even if you leave.", file=sys.stderr)
    while record.finished is None:
        time.sleep(POLL_EVERY)
        try:
            record, _ = ask_for(Drill, remote, f"/v1/drill/{record.id}")
        except UserError as error:
            raise UserError(f"{error}\nThe tests that were sent are resolved once the controller runs.") from None
    print_json(record) if as_json else print(*lines(record), sep="\n")
    if not record.ok:
        raise typer.Exit(1)
