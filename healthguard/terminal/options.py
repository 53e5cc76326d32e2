"""Options and output that several commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from healthguard.model.errors import UserError

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Policies = Annotated[
    list[str] | None,
    typer.Option("--policy", metavar="P", help="A policy file, a folder or 'builtin' (the default). May be repeated."),
]
ConfigPath = Annotated[Path, typer.Option("--config", metavar="FILE", help="The controller's configuration.")]
OptionalConfig = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="Use this configuration's policies and settings.")
]
TokenFile = Annotated[
    Path | None, typer.Option("--token-file", metavar="FILE", envvar="HEALTHGUARD_TOKEN_FILE", help="A bearer token.")
]
CaFile = Annotated[
    Path | None,
    typer.Option("--ca-file", metavar="FILE", envvar="HEALTHGUARD_CA_FILE", help="The controller's authority, in PEM."),
]
Reason = Annotated[str, typer.Option("--reason", metavar="TEXT", help="Why, for the record.")]
Everything = Annotated[bool, typer.Option("--all", help="Cut no list short.")]
NodeName = Annotated[str, typer.Argument(metavar="NODE")]
_Urls = Annotated[
    list[str],
    typer.Option("--controller", metavar="URL", envvar="HEALTHGUARD_CONTROLLER", help="Whom to ask. May be repeated."),
]


class Remote(NamedTuple):
    """How to reach a running controller. Each field is an option of the commands that have `@remote_options`."""

    controller: _Urls = ["http://127.0.0.1:9470"]
    token_file: TokenFile = None
    ca_file: CaFile = None


def remote_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of `Remote` in place of the command's keyword-only parameter `remote`."""

    @wraps(command)
    def run(**given: Any) -> None:
        remote = Remote(*(given.pop(name) for name in Remote._fields))
        command(remote=remote, **given)

    signature, parameters = inspect.signature(command), []
    for parameter in signature.parameters.values():
        parameters += _REMOTE_PARAMETERS if parameter.name == "remote" else [parameter]
    run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return run


_REMOTE_PARAMETERS = [one.replace(kind=one.KEYWORD_ONLY) for one in inspect.signature(Remote).parameters.values()]


def new_group(help_text: str) -> typer.Typer:
    return typer.Typer(
        help=help_text,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def print_json(value: object) -> None:
    """Bytes are taken to be JSON already."""
    import msgspec

    print(msgspec.json.format(value if isinstance(value, bytes) else msgspec.json.encode(value)).decode())


def local_user() -> str:
    import getpass

    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return ""


def duration_option(option: str, text: str) -> float:
    from healthguard.model.durations import parse_duration

    try:
        return parse_duration(text)
    except ValueError as error:
        raise UserError(f"{option}: {error}") from None
