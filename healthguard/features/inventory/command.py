"""`healthguard inventory`."""

from typing import Annotated

import typer

from healthguard.model.errors import UserError
from healthguard.terminal.options import Json, Remote, print_json, remote_options


@remote_options
def inventory(
    *,
    remote: Remote,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, with a row for each GPU and port.")] = False,
    as_json: Json = False,
) -> None:
    """List the fleet's GPUs, ports and versions, and what is missing or was replaced."""
    from healthguard.features.inventory.schema import Inventory
    from healthguard.features.inventory.text import print_inventory, print_inventory_csv
    from healthguard.terminal.client import ask_for

    if as_csv and as_json:
        raise UserError("give --csv or --json, not both")
    answer, body = ask_for(Inventory, remote, "/v1/inventory")
    if as_json:
        print_json(body)
    elif as_csv:
        print_inventory_csv(answer)
    else:
        print_inventory(answer)
