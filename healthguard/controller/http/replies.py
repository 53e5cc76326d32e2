"""The API's replies. Every error reply is JSON with the key `error`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec
from aiohttp import web

from healthguard.model.errors import UserError


def json_reply(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


def http_error(kind: Callable[..., web.HTTPError], error: str, **headers: str) -> web.HTTPError:
    """An exception for a handler to raise. An underscore in a header's name stands for a hyphen."""
    text = msgspec.json.encode({"error": error}).decode()
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return kind(text=text, content_type="application/json", headers=named)


@contextmanager
def user_errors_as(kind: Callable[..., web.HTTPError]) -> Iterator[None]:
    """Turns a UserError from the block into an error reply of this kind."""
    try:
        yield
    except UserError as error:
        raise http_error(kind, str(error)) from None
