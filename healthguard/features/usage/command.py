"""`healthguard usage`."""

from typing import Annotated

import typer

from healthguard.model.errors import UserError
from healthguard.terminal.options import Json, Remote, print_json, remote_options


@remote_options
def usage(
    start: Annotated[str, typer.Option("--from", metavar="WHEN", help="How long ago, a date or a time.")] = "7d",
    end: Annotated[str, typer.Option("--to", metavar="WHEN", help="Likewise.")] = "now",
    team: Annotated[str | None, typer.Option("--team", metavar="NAME", help="Only this team.")] = None,
    *,
    remote: Remote,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, with a row for each team.")] = False,
    as_json: Json = False,
) -> None:
    """Show what each team owns, holds, uses, strands and loses to faults."""
    from urllib.parse import urlencode

    from healthguard.features.usage.schema import Usage
    from healthguard.features.usage.text import print_usage, print_usage_csv
    from healthguard.terminal.client import ask_for

    if as_csv and as_json:
        raise UserError("give --csv or --json, not both")
    query = urlencode({"from": start, "to": end} | ({} if team is None else {"team": team}), errors="replace")
    answer, body = ask_for(Usage, remote, f"/v1/usage?{query}")
    if as_json:
        print_json(body)
    elif as_csv:
        print_usage_csv(answer)
    else:
        print_usage(answer)
