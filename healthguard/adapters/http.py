"""The one async HTTP client. It sets up TLS, limits time and size, keeps secrets out of errors, and fences writes.

Redirects are never followed, so headers reach only the host that they were written for. No cookies are kept.
aiohttp is slow to import, so it is imported at the first request: a command that only reads settings does not wait
for it. The agent and the commands that ask a controller have small blocking clients of their own.
"""

from __future__ import annotations

import io
import ipaddress
import os
import socket
import ssl
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from healthguard.adapters import fencing
from healthguard.model.errors import UserError
from healthguard.model.text import format_duration, one_line

if TYPE_CHECKING:
    import aiohttp
    from yarl import URL

ErrorKind = Literal[
    "timeout", "too_large", "certificate", "handshake", "proxy", "connect", "lost", "not_http", "invalid", "not_leader"
]


class HttpError(Exception):
    """No whole reply arrived. The text is safe to show: it quotes neither the URL nor a header."""

    def __init__(self, kind: ErrorKind, text: str, detail: str = "") -> None:
        super().__init__(f"{text}: {detail}" if detail else text)
        self.kind = kind
        self.detail = detail
        """The reason that the operating system, OpenSSL or the proxy gave, for a caller that has its own wording."""


@dataclass(frozen=True)
class HttpReply:
    status: int
    headers: Mapping[str, str] = field(repr=False)
    """Names are matched without regard to case."""
    body: bytes = field(repr=False)


class HttpClient:
    """Sends the requests of one adapter, and owns its connections.

    By default each request has a connection of its own, and there is nothing to close. With `keep_alive`, requests
    share at most `max_connections` (0 is no limit), an idle one stays open for that many seconds, and the owner must
    call `close` or use `async with`. With `env_proxy`, HTTP_PROXY, HTTPS_PROXY and NO_PROXY are obeyed.
    """

    def __init__(
        self,
        timeout: float = 10.0,
        *,
        max_bytes: int = 32 << 20,
        headers: Mapping[str, str] = {},
        tls: ssl.SSLContext | None = None,
        env_proxy: bool = False,
        keep_alive: float | None = None,
        max_connections: int = 0,
    ) -> None:
        self._timeout, self._max_bytes, self._tls, self._env_proxy = timeout, max_bytes, tls, env_proxy
        self._headers = {"User-Agent": "healthguard", **headers}
        self._keep_alive, self._max_connections = keep_alive, max_connections
        self._pool: aiohttp.TCPConnector | None = None
        self._sessions: dict[bool, aiohttp.ClientSession] = {}
        """One for reads and one for writes, on the same pool, so that reads do not pay for the fencing hooks."""

    async def request(self, method: str, url: str | URL, **options: Any) -> HttpReply:
        """Returns the whole reply, whatever its status. Takes the options of `stream`. Raises HttpError."""
        async with self.stream(method, url, **options) as response:
            body = io.BytesIO()  # Unlike a list of chunks that is joined, it never holds a large reply twice.
            while chunk := await response.content.readany():
                body.write(chunk)
                if body.tell() > self._max_bytes:
                    raise HttpError("too_large", f"the reply is larger than {self._max_bytes >> 20} MiB")
            return HttpReply(response.status, response.headers, body.getvalue())

    @asynccontextmanager
    async def stream(
        self,
        method: str,
        url: str | URL,
        *,
        timeout: float | aiohttp.ClientTimeout | None = None,
        writes: bool | None = None,
        **options: Any,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Gives the response with its body unread, and with no limit on its size. Raises HttpError.

        A write is fenced: it is not sent once the leader's term has ended. Every method but GET and HEAD counts as a
        write, unless `writes` says otherwise. `options` go to aiohttp: `data`, `json`, `params`, `headers` and so on.
        """
        import aiohttp

        if writes is None:
            writes = method.upper() not in ("GET", "HEAD")
        if not isinstance(timeout, aiohttp.ClientTimeout):
            seconds = timeout or self._timeout
            timeout = aiohttp.ClientTimeout(total=seconds, ceil_threshold=seconds + 1)
        options["ssl"] = options.get("ssl") or self._tls or True
        try:
            if self._env_proxy:
                options["proxy"] = proxy_for(str(url))
            if writes:
                fencing.check()
            async with (
                self._new_session(writes) if self._keep_alive is None else nullcontext(self._shared(writes)) as session,
                session.request(method, url, timeout=timeout, allow_redirects=False, **options) as response,
            ):
                yield response
        except TimeoutError:
            within = f"within {format_duration(timeout.total)}" if timeout.total else "in time"
            raise HttpError("timeout", f"no answer {within}") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise _describe(error) from None

    async def close(self) -> None:
        """Closes the shared connections. A later request opens new ones."""
        pool, sessions, self._pool, self._sessions = self._pool, self._sessions, None, {}
        for session in sessions.values():
            await session.close()
        if pool:
            await pool.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _shared(self, writes: bool) -> aiohttp.ClientSession:
        if self._pool is None:
            import aiohttp

            idle: dict[str, Any] = (
                {"keepalive_timeout": self._keep_alive} if self._keep_alive else {"force_close": True}
            )
            # A client with no connection limit talks to a whole fleet: too many names to look up every few seconds.
            dns_seconds = 10 if self._max_connections else 120
            self._pool = aiohttp.TCPConnector(limit=self._max_connections, ttl_dns_cache=dns_seconds, **idle)
        if writes not in self._sessions:
            self._sessions[writes] = self._new_session(writes)
        return self._sessions[writes]

    def _new_session(self, writes: bool) -> aiohttp.ClientSession:
        import aiohttp

        return aiohttp.ClientSession(
            connector=self._pool,
            connector_owner=self._pool is None,
            headers=self._headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            trace_configs=[_fencing_hooks()] if writes else None,
        )


def _fencing_hooks() -> aiohttp.TraceConfig:
    """aiohttp calls these after any wait for a connection, just before it writes the bytes."""
    import aiohttp

    async def check(*_: object) -> None:
        fencing.check()

    trace = aiohttp.TraceConfig()
    trace.on_request_headers_sent.append(check)
    trace.on_request_chunk_sent.append(check)
    return trace


def _describe(error: Exception) -> HttpError:
    """aiohttp's own messages can quote the URL and the headers, so none of them is passed on."""
    import aiohttp

    if isinstance(error, fencing.NotLeaderError) or isinstance(error.__cause__, fencing.NotLeaderError):
        return HttpError("not_leader", fencing.NOT_LEADER)
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        # After a comma, OpenSSL's reason goes on to name the host.
        reason = str(getattr(error.certificate_error, "verify_message", "not valid")).partition(",")[0]
        return HttpError("certificate", "the server's certificate is not trusted", reason)
    if isinstance(error, aiohttp.ClientSSLError | ssl.SSLError):
        return HttpError("handshake", "the TLS handshake failed")
    if isinstance(error, aiohttp.ClientHttpProxyError):
        refused = HttpError("proxy", f"the proxy answered HTTP {error.status}")
        refused.detail = str(error.status)
        return refused
    if isinstance(error, aiohttp.ClientConnectorError):
        whom = " to the proxy" if isinstance(error, aiohttp.ClientProxyConnectionError) else ""
        if isinstance(error.os_error, socket.gaierror):
            reason = "the host name does not resolve"
        else:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no address answered"
        return HttpError("connect", f"cannot connect{whom}", reason)
    if isinstance(error, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError | OSError):
        return HttpError("lost", "the connection was lost before the answer came")
    if isinstance(error, aiohttp.ClientResponseError):
        return HttpError("not_http", "the answer was not HTTP")
    return HttpError("invalid", f"the request could not be made ({type(error).__name__})")


def load_ca(ca_file: Path | None) -> ssl.SSLContext | None:
    """A TLS context that trusts only the file's certificates, or None for the system's. Raises UserError."""
    try:
        return ssl.create_default_context(cafile=ca_file) if ca_file else None
    except OSError as error:
        reason = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise UserError(f"cannot use the ca_file {ca_file}: {reason}") from None


def redact(text: str, secrets: Iterable[str]) -> str:
    """A server's own words as one short line, without the secrets that it was sent and may have echoed."""
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "***")
    return one_line(text, 300)


def is_http_url(url: str) -> bool:
    """Whether it is an http:// or https:// URL with a host, a usable port and no spaces."""
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        return False
    return bool(usable) and url.isprintable() and " " not in url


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
