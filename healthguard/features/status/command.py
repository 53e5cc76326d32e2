"""`healthguard status`."""

from typing import Annotated

import typer

from healthguard.terminal.options import (
    DEFAULT_CONTROLLER,
    CaFile,
    ControllerUrl,
    Json,
    TokenFile,
    print_json,
)


def status(
    controller: ControllerUrl = DEFAULT_CONTROLLER,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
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
        print_json(ask_for(AnyNodeList, controller, token_file, ca_file, path)[1])
    else:
        print_status(ask_for(FleetStatus, controller, token_file, ca_file, path)[0], everything)
