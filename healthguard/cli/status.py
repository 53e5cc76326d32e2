"""`healthguard status`."""

from typing import Annotated

import typer

from healthguard.model.errors import UserError
from healthguard.terminal.options import DEFAULT_CONTROLLER, CaFile, ControllerUrl, Json, TokenFile, print_json


def status(
    controller: ControllerUrl = DEFAULT_CONTROLLER,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
    everything: Annotated[bool, typer.Option("--all", help="List the healthy nodes too.")] = False,
    as_json: Json = False,
) -> None:
    """Show the sick nodes and the controller's own health."""
    import msgspec

    from healthguard.model.status import FleetStatus
    from healthguard.terminal.client import ask
    from healthguard.terminal.printing import print_status

    body = ask(controller, token_file, "/v1/nodes?signals=false", ca_file=ca_file)
    try:
        if as_json:
            answer = msgspec.json.decode(body, type=dict[str, object])
            msgspec.convert(answer.get("nodes"), list[dict[str, object]])
            print_json(answer)
        else:
            print_status(msgspec.json.decode(body, type=FleetStatus), everything)
    except msgspec.DecodeError as error:
        raise UserError(f"the answer from {', '.join(controller)} is not a healthguard controller's: {error}") from None
