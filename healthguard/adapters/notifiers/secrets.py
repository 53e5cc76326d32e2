"""Secrets from files and the environment.

They are read again for every attempt, so a rotated one needs no restart. An error says where the secret should
be, never what is there.
"""

import asyncio
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from healthguard.adapters.notifiers.base import Retry
from healthguard.model.errors import UserError
from healthguard.model.text import decode

T = TypeVar("T")

_MAX_BYTES = 65536


def from_file(setting: str, path: Path) -> str:
    where = f"{setting} {path}"
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {where}: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise UserError(f"{where} is too large to be a secret")
    return _one_word(decode(data), where)


def from_environment(setting: str, name: str) -> str:
    where = f"the environment variable {name} ({setting})"
    if name not in os.environ:
        raise UserError(f"{where} is not set")
    return _one_word(os.environ[name].replace("\ufeff", ""), where)


def _one_word(text: str, where: str) -> str:
    secret = text.strip()
    if not secret:
        raise UserError(f"{where} is empty")
    if not secret.isprintable() or " " in secret:
        raise UserError(f"{where} must hold the secret alone, on one line and with no spaces")
    return secret


async def reread(read: Callable[[], T], timeout: float) -> T:
    """Reads off the event loop, as a mount can hang. A secret that is missing now may be in the middle of rotation."""
    try:
        return await asyncio.wait_for(asyncio.to_thread(read), timeout)
    except UserError as error:
        raise Retry(str(error)) from None
    except TimeoutError:
        raise Retry("reading a secret's file timed out") from None
