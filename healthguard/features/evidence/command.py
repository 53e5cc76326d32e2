"""`healthguard evidence`."""

from pathlib import Path
from typing import Annotated

import typer

from healthguard.model.errors import UserError
from healthguard.terminal.options import (
    DEFAULT_CONTROLLER,
    CaFile,
    ControllerUrl,
    Json,
    TokenFile,
)


def evidence(
    node: Annotated[str, typer.Argument(metavar="NODE")],
    controller: ControllerUrl = DEFAULT_CONTROLLER,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write to this file instead.")] = None,
    as_json: Json = False,
) -> None:
    """Write what a vendor asks for in an RMA request."""
    import msgspec

    from healthguard.features.evidence.schema import NodeEvidence
    from healthguard.features.evidence.text import render
    from healthguard.terminal.client import ask_for, path_segment

    found, body = ask_for(
        NodeEvidence, controller, token_file, ca_file, f"/v1/nodes/{path_segment(node, 'node')}/evidence"
    )
    text = msgspec.json.format(body).decode() if as_json else render(found)
    if output is None:
        print(text)
        return
    try:
        output.write_text(f"{text}\n", encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write {output}: {error.strerror}") from None
