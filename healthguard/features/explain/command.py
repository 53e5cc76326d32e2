"""`healthguard explain`."""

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


def explain(
    node: Annotated[str, typer.Argument(metavar="NODE")],
    controller: ControllerUrl = DEFAULT_CONTROLLER,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
    everything: Annotated[bool, typer.Option("--all", help="Cut no list short.")] = False,
    as_json: Json = False,
) -> None:
    """Say why a node is out, or why not, and what brings it back."""
    from healthguard.features.explain.schema import Explanation
    from healthguard.features.explain.text import render
    from healthguard.terminal.client import ask_for, path_segment

    found, body = ask_for(
        Explanation, controller, token_file, ca_file, f"/v1/nodes/{path_segment(node, 'node')}/explain"
    )
    if as_json:
        print_json(body)
    else:
        print(render(found, everything))
