"""The notifiers' use of the HTTP client: one request to a service, and what its reply means for the message."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from email.utils import mktime_tz, parsedate_tz
from functools import partial
from http.client import responses
from pathlib import Path
from typing import TYPE_CHECKING

from healthguard.adapters.http import HttpClient, HttpError, load_ca
from healthguard.adapters.notifiers.base import Refused, Retry
from healthguard.adapters.notifiers.secrets import reread

if TYPE_CHECKING:
    import aiohttp

# Only these statuses mean that the message itself is bad. Any other may come from a wrong URL, an expired token or a
# proxy that is restarting. Someone can fix those, and the page must still be in the outbox when they have.
_FINAL = frozenset({400, 413, 422})
_EXCERPT_BYTES = 4096
_BODY_BYTES = 32 * 2**20
_THROTTLED_SECONDS = 1.0


@dataclass(frozen=True)
class ServiceReply:
    status: int
    retry_after: float | None = None
    excerpt: str = ""
    """The start of the body, if the status is 400 or above. It may echo any part of the request."""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    """By lower-case name."""
    body: bytes = field(default=b"", repr=False)
    """A success's body, if it was asked for."""

    def check(self, detail: str = "") -> None:
        """Raises Retry or Refused, unless the service took the message."""
        if 200 <= self.status < 300:
            return
        if 300 <= self.status < 400:
            detail = "redirects are not followed; configure the final URL"
        text = f"HTTP {self.status} {responses.get(self.status, '')}".strip() + (f": {detail}" if detail else "")
        if self.status in _FINAL:
            raise Refused(text)
        if self.status == 429 and self.retry_after is None:
            raise Retry(text, _THROTTLED_SECONDS)
        raise Retry(text, self.retry_after)


class NotifierClient:
    """Opens a new connection for each request, because messages are rare and an idle connection may have been cut.

    It reads `ca_file` again for each request. Making one raises UserError if that file cannot be used.
    """

    def __init__(self, timeout: float, ca_file: Path | None = None) -> None:
        self.timeout = timeout
        self._ca_file = ca_file
        self._http = HttpClient(timeout, headers={"Content-Type": "application/json"}, env_proxy=True)
        load_ca(ca_file)

    async def post(self, url: str, body: bytes, headers: Mapping[str, str] | None = None) -> ServiceReply:
        """Does not wait for the body of a success. Raises Retry if no reply came."""
        return await self.request("POST", url, body, headers, read=False)

    async def request(
        self, method: str, url: str, body: bytes | None, headers: Mapping[str, str] | None = None, read: bool = True
    ) -> ServiceReply:
        """With `read`, the reply includes the body of a success. Raises Retry if no reply came."""
        tls = await reread(partial(load_ca, self._ca_file), self.timeout) if self._ca_file else None
        try:
            async with self._http.stream(method, url, data=body, headers=headers, ssl=tls, writes=True) as response:
                wait = retry_after(response.headers.get("Retry-After", ""), time.time())
                named = {name.lower(): value for name, value in response.headers.items()}
                if response.status >= 400:
                    excerpt = await _read(response, _EXCERPT_BYTES)
                    return ServiceReply(response.status, wait, excerpt.decode(errors="replace"), named)
                content = await _read(response, _BODY_BYTES) if read else b""
                return ServiceReply(response.status, wait, "", named, content)
        except HttpError as error:
            raise Retry(str(error)) from None


def retry_after(header: str, now: float) -> float | None:
    """Seconds to wait. The Retry-After header holds either a number of seconds or a date."""
    try:
        date = parsedate_tz(header)
        seconds = mktime_tz(date) - now if date else float(header)
    except (ValueError, OverflowError):
        return None
    return max(seconds, 0.0) if math.isfinite(seconds) else None


async def _read(response: "aiohttp.ClientResponse", limit: int) -> bytes:
    data = bytearray()
    while len(data) < limit and (more := await response.content.read(limit - len(data))):
        data += more
    return bytes(data)
