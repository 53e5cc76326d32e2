"""`healthguard run` and `healthguard token`."""

from typing import Annotated

import typer

from healthguard.cli.common import ConfigPath, Json, print_json
from healthguard.model.errors import UserError


def run(
    config: ConfigPath,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Observe only: write to no scheduler or pager.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Log in JSON.")] = False,
) -> None:
    """Run the controller."""
    import asyncio

    from healthguard.config.settings import load_config
    from healthguard.controller.journal import configure_logging
    from healthguard.controller.last_word import page_if_unusable
    from healthguard.controller.service import serve

    configure_logging(as_json)
    loaded = load_config(config)
    asyncio.run(page_if_unusable(serve(loaded, dry_run), loaded, dry_run))


def token(
    config: ConfigPath,
    node: Annotated[str | None, typer.Option(metavar="HOSTLIST", help="For these nodes to report with.")] = None,
    operator: Annotated[str | None, typer.Option(metavar="NAME", help="For a person who may change things.")] = None,
    viewer: Annotated[str | None, typer.Option(metavar="NAME", help="For a person who may only look.")] = None,
    as_json: Json = False,
) -> None:
    """Print a bearer token."""
    from healthguard.config.settings import load_config
    from healthguard.controller.tokens import Role, Tokens
    from healthguard.model.hosts import expand

    asked = [(role, name) for role, name in zip(Role, (node, operator, viewer), strict=True) if name is not None]
    if len(asked) != 1:
        raise UserError("give exactly one of --node, --operator and --viewer")
    role, name = asked[0]
    if not name.strip() or not name.isprintable():
        raise UserError(f"--{role} needs a name of printable characters")
    if role is Role.NODE:
        try:
            expand(name)
        except ValueError as error:
            raise UserError(str(error)) from None
    secret_file = load_config(config).file.secret_file
    if secret_file is None:
        raise UserError(f"{config}: there is no 'secret_file' to sign a token with")
    signed = Tokens.from_file(secret_file).issue(role, name)
    if as_json:
        print_json({"token": signed, "role": role, "name": name})
    else:
        print(signed)
