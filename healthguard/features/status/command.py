"""`healthguard status`."""

from typing import Annotated

import typer

from healthguard.terminal.options import Json, Remote, print_json, remote_options


@remote_options
def status(
    *,
    remote: Remote,
    everything: Annotated[bool, typer.Option("--all", help="List the healthy nodes too.")] = False,
    as_json: Json = False,
) -> None:
    """Show the sick nodes and the controller's own health."""
    from healthguard.features.status.schema import AnyNodeList
    from healthguard.features.status.text import print_status
    from healthguard.model.status import FleetStatus
    from healthguard.terminal.client import ask_for

    path = "/v1/nodes?signals=false"
    if as_json:
        print_json(ask_for(AnyNodeList, remote, path)[1])
    else:
        print_status(ask_for(FleetStatus, remote, path)[0], everything)
