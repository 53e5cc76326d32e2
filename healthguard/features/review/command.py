"""`healthguard policy review`."""

from typing import Annotated

import typer

from healthguard.terminal.options import Json, Remote, print_json, remote_options


@remote_options
def review(
    since: Annotated[str, typer.Option("--since", metavar="WHEN", help="How long ago, a date or a time.")] = "30d",
    horizon: Annotated[
        str, typer.Option("--horizon", metavar="DURATION", help="How soon after a finding a fatal fault counts.")
    ] = "7d",
    *,
    remote: Remote,
    as_json: Json = False,
) -> None:
    """Show how often each rule fired, was overridden, or was followed by a fatal fault."""
    from urllib.parse import urlencode

    from healthguard.features.review.schema import Review
    from healthguard.features.review.text import print_review
    from healthguard.terminal.client import ask_for

    query = urlencode({"since": since, "horizon": horizon}, errors="replace")
    answer, body = ask_for(Review, remote, f"/v1/review?{query}")
    if as_json:
        print_json(body)
    else:
        print_review(answer)
