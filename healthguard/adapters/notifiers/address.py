"""A URL that may be a secret, so that it can come from a file or the environment."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from healthguard.adapters.notifiers import secrets
from healthguard.adapters.notifiers.base import check_url
from healthguard.model.errors import UserError


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError("it takes the name of an environment variable, not the secret itself")
    return name


Variable = Annotated[str, AfterValidator(_variable)]
"""The name of an environment variable. Errors quote it, so a secret that was pasted in its place is refused."""


def secret_url(file: Path | None, variable: str | None) -> str:
    """From `url_file` or else `url_env`, as it is now. Raises UserError, without quoting it."""
    url = secrets.from_file("url_file", file) if file else secrets.from_environment("url_env", variable or "")
    try:
        return check_url(url)
    except ValueError as error:
        where = f"url_file {file}" if file else f"the environment variable {variable} (url_env)"
        raise UserError(f"{where}: {error}") from None
