"""Reads requests' bodies in bounded space and time.

The node that a report is about is known only after the body is read. So large bodies are limited by sender, which is
an address and a token. Small bodies are not, because a whole fleet may share one token and one proxy.
"""

import asyncio
import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import msgspec
from aiohttp import web

from healthguard.controller.http.access.tokens import token_id
from healthguard.controller.http.rate_limiter import RateLimiter
from healthguard.controller.http.replies import http_error

MAX_BODY = 4 * 2**20
LARGE = 512 * 2**10
LARGE_AT_ONCE = 64
LARGE_AT_ONCE_EACH = 4
WASTE_PER_SECOND = 2 * 2**20
"""How many bytes of large bodies a sender may have read and then refused."""
BODY_TIMEOUT = 30.0
IDLE_TIMEOUT = 300.0
"""For a connection that is between requests, or has yet to finish a request's headers."""

T = TypeVar("T")
_BOM = b"\xef\xbb\xbf"
_Sender = tuple[str | None, str | None]


def handler_args() -> dict[str, object]:
    """Arguments for `web.Application`. We decompress bodies ourselves, as aiohttp would go on after one is refused."""
    return {"auto_decompress": False, "keepalive_timeout": IDLE_TIMEOUT}


def too_large(error: str) -> web.HTTPError:
    return http_error(partial(web.HTTPRequestEntityTooLarge, MAX_BODY), error)


def too_often(error: str, wait: float) -> web.HTTPError:
    return http_error(web.HTTPTooManyRequests, error, Retry_After=str(math.ceil(wait)))


class BodyReader:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._waste = RateLimiter(WASTE_PER_SECOND)
        self._reading: Counter[_Sender] = Counter()

    async def read(self, request: web.Request) -> bytes:
        """The body, decompressed and without a BOM. Raises the HTTP error."""
        if (request.content_length or 0) > MAX_BODY:
            raise _over_the_limit()
        content = request.content
        whole = content.is_eof() and not content.exception() and content.total_bytes <= LARGE
        if whole and "Content-Encoding" not in request.headers:
            return content.read_nowait().removeprefix(_BOM)
        body = _Body(request)
        try:
            async with asyncio.timeout(None if content.is_eof() else BODY_TIMEOUT):
                if not await body.fill(LARGE):
                    with self._large_slot(request):
                        if not await body.fill(MAX_BODY):
                            raise _over_the_limit()
        except TimeoutError:
            reply = http_error(web.HTTPRequestTimeout, f"the body did not arrive within {BODY_TIMEOUT:g} s")
            reply.force_close()
            raise reply from None
        except (web.RequestPayloadError, ConnectionError, zlib.error):
            raise http_error(web.HTTPBadRequest, "the body is cut short, or does not match its encoding") from None
        return b"".join(body.parts).removeprefix(_BOM)

    async def read_json(self, request: web.Request, kind: type[T]) -> T:
        """An empty body counts as `{}`."""
        try:
            return msgspec.json.decode(await self.read(request) or b"{}", type=kind)
        except (ValueError, RecursionError) as error:
            raise http_error(web.HTTPBadRequest, f"the request cannot be read: {error}") from None

    def wasted(self, request: web.Request, size: int) -> None:
        """Call when a body that was read is refused."""
        if size > LARGE:
            self._waste.charge(_sender(request), self._clock(), size)

    @contextmanager
    def _large_slot(self, request: web.Request) -> Iterator[None]:
        sender = _sender(request)
        if wait := self._waste.wait(sender, self._clock()):
            raise too_often("too many large bodies from this sender were refused", wait)
        if self._reading[sender] >= LARGE_AT_ONCE_EACH or self._reading.total() >= LARGE_AT_ONCE:
            raise too_often("too many large bodies are arriving at once", 1)
        self._reading[sender] += 1
        try:
            yield
        except Exception:
            self.wasted(request, MAX_BODY)
            raise
        finally:
            self._reading -= Counter([sender])


class _Body:
    def __init__(self, request: web.Request) -> None:
        self.parts: list[bytes] = []
        self._content, self._size, self._received = request.content, 0, 0
        encoding = request.headers.get("Content-Encoding", "").strip().lower()
        if encoding not in ("", "identity", "gzip", "deflate"):
            raise http_error(web.HTTPUnsupportedMediaType, "a body must be plain, or packed with gzip or deflate")
        self._unpacker = zlib.decompressobj(32 + zlib.MAX_WBITS) if encoding in ("gzip", "deflate") else None

    async def fill(self, limit: int) -> bool:
        """Returns whether the body ends within the limit, both as it is sent and unpacked."""
        unpacker = self._unpacker
        while max(self._size, self._received) <= limit:
            part = unpacker.unconsumed_tail if unpacker and not unpacker.eof else b""
            if not part:
                part = await self._content.readany()
                self._received += len(part)
            if not part:
                if unpacker and (not unpacker.eof or unpacker.unused_data):
                    raise zlib.error
                return True
            self.parts.append(unpacker.decompress(part, limit + 1 - self._size) if unpacker else part)
            self._size += len(self.parts[-1])
        return False


def _over_the_limit() -> web.HTTPError:
    return too_large(f"a body may be at most {MAX_BODY} bytes, packed or unpacked")


def _sender(request: web.Request) -> _Sender:
    """One token can be spelt in many ways in the header, so this takes its id."""
    header = request.headers.get("Authorization", "")
    return request.remote, token_id(header.partition(" ")[2].strip()) if "." in header else header
