"""`healthguard evidence`."""

from pathlib import Path
from typing import Annotated

import typer

from healthguard.model.errors import UserError
from healthguard.terminal.options import Json, NodeName, Remote, remote_options


@remote_options
def evidence(
    node: NodeName,
    *,
    remote: Remote,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write to this file instead.")] = None,
    as_json: Json = False,
) -> None:
    """Write what a vendor asks for in an RMA request."""
    import msgspec

    from healthguard.features.evidence.schema import NodeEvidence
    from healthguard.features.evidence.text import render
    from healthguard.terminal.client import ask_for, path_segment

    found, body = ask_for(NodeEvidence, remote, f"/v1/nodes/{path_segment(node, 'node')}/evidence")
    text = msgspec.json.format(body).decode() if as_json else render(found)
    if output is None:
        print(text)
        return
    try:
        output.write_text(f"{text}\n", encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write {output}: {error.strerror}") from None
