"""One request to a service, and what its answer means for the message.

aiohttp's errors quote the URL, which may be a secret, so each is put into words of our own. Import this module only
when a notifier is built: aiohttp is slow to load.
"""

import ipaddress
import math
import os
import socket
import ssl
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from email.utils import mktime_tz, parsedate_tz
from http.client import responses
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from healthguard.adapters import fencing
from healthguard.adapters.notifiers.base import Refused, Retry
from healthguard.adapters.notifiers.secrets import reread
from healthguard.model.durations import format_duration
from healthguard.model.errors import UserError

# Only these blame the message. Any other status may be a wrong URL, a stale token or a proxy in the middle of a
# roll-out: someone can put those right, and the page must still be there when they have.
_FINAL = frozenset({400, 413, 422})
_EXCERPT_BYTES = 4096
_BODY_BYTES = 32 * 2**20
_THROTTLED_SECONDS = 1.0


@dataclass(frozen=True)
class Reply:
    status: int
    retry_after: float | None = None
    excerpt: str = ""
    """The start of a failure's body. It may echo any part of the request."""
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
        cause = f"HTTP {self.status} {responses.get(self.status, '')}".strip() + (f": {detail}" if detail else "")
        if self.status in _FINAL:
            raise Refused(cause)
        if self.status == 429 and self.retry_after is None:
            raise Retry(cause, _THROTTLED_SECONDS)
        raise Retry(cause, self.retry_after)


class Client:
    """Makes a new connection for each message: they are rare, and an idle one may have been cut without a word."""

    def __init__(self, timeout: float, ca_file: Path | None = None) -> None:
        self.timeout = timeout
        self._ca_file = ca_file
        self._trust()

    async def post(self, url: str, body: bytes, headers: Mapping[str, str] | None = None) -> Reply:
        """Raises Retry if no answer came."""
        return await self.request("POST", url, body, headers, read=False)

    async def request(
        self, method: str, url: str, body: bytes | None, headers: Mapping[str, str] | None = None, read: bool = True
    ) -> Reply:
        """Raises Retry if no answer came. With `read`, the answer includes the body of a success."""
        trust = await reread(self._trust, self.timeout) if self._ca_file else True
        defaults = {"Content-Type": "application/json", "User-Agent": "healthguard"}
        timeout, checks = aiohttp.ClientTimeout(total=self.timeout), fencing.for_http(reads_too=True)
        try:
            fencing.check()
            async with (
                aiohttp.ClientSession(headers=defaults, timeout=timeout, trace_configs=checks) as session,
                session.request(
                    method, url, data=body, headers=headers, ssl=trust, proxy=proxy_for(url), allow_redirects=False
                ) as response,
            ):
                wait = retry_after(response.headers.get("Retry-After", ""), time.time())
                named = {name.lower(): value for name, value in response.headers.items()}
                if response.status >= 400:
                    excerpt = await _read(response, _EXCERPT_BYTES)
                    return Reply(response.status, wait, excerpt.decode(errors="replace"), named)
                return Reply(response.status, wait, "", named, await _read(response, _BODY_BYTES) if read else b"")
        except TimeoutError:
            raise Retry(f"no answer within {format_duration(self.timeout)}") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise Retry(_in_words(error) if fencing.is_open() else fencing.CAUSE) from None

    def _trust(self) -> ssl.SSLContext | bool:
        if self._ca_file is None:
            return True
        try:
            return ssl.create_default_context(cafile=self._ca_file)
        except ssl.SSLError:
            raise UserError(f"ca_file {self._ca_file} holds no PEM certificate") from None
        except OSError as error:
            raise UserError(f"cannot read ca_file {self._ca_file}: {error.strerror}") from None


def retry_after(header: str, now: float) -> float | None:
    """Seconds to wait, from either form of the header."""
    try:
        date = parsedate_tz(header)
        seconds = mktime_tz(date) - now if date else float(header)
    except (ValueError, OverflowError):
        return None
    return max(seconds, 0.0) if math.isfinite(seconds) else None


def proxy_for(url: str) -> str | None:
    """The proxy that the environment names. aiohttp's own look-up would also send passwords from ~/.netrc."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    try:
        local = ipaddress.ip_address(host).is_loopback
    except ValueError:
        local = host == "localhost"
    proxy = None if local or proxy_bypass(host) else getproxies().get(parts.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


async def _read(response: aiohttp.ClientResponse, limit: int) -> bytes:
    data = bytearray()
    while len(data) < limit and (more := await response.content.read(limit - len(data))):
        data += more
    return bytes(data)


def _in_words(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        # After a comma, OpenSSL's reason goes on to name the host.
        reason = str(getattr(error.certificate_error, "verify_message", "not valid")).partition(",")[0]
        return f"the server's certificate is not trusted: {reason}"
    if isinstance(error, aiohttp.ClientSSLError | ssl.SSLError):
        return "the TLS handshake failed"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy answered HTTP {error.status}"
    if isinstance(error, aiohttp.ClientConnectorError):
        whom = " to the proxy" if isinstance(error, aiohttp.ClientProxyConnectionError) else ""
        if isinstance(error.os_error, socket.gaierror):
            return f"cannot connect{whom}: the host name does not resolve"
        return f"cannot connect{whom}" + (f": {os.strerror(error.errno)}" if error.errno else "")
    if isinstance(error, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError | OSError):
        return "the connection was lost before the answer came"
    if isinstance(error, aiohttp.ClientResponseError):
        return "the answer was not HTTP"
    return f"the request could not be made ({type(error).__name__})"
