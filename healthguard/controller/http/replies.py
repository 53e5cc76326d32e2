"""The API's answers. Every refusal is JSON with an `error` that names its cause."""

from collections.abc import Callable

import msgspec
from aiohttp import web


def json_reply(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


def refusal(kind: Callable[..., web.HTTPError], cause: str, **headers: str) -> web.HTTPError:
    text = msgspec.json.encode({"error": cause}).decode()
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return kind(text=text, content_type="application/json", headers=named)
