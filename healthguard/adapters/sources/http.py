"""What the exporter and Prometheus sources share: access settings, and a bounded fetch whose errors hold no secret.

Redirects are not followed, so that headers reach only the host that they were written for.
"""

import base64
import os
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

import aiohttp
import structlog
from pydantic import AfterValidator, ConfigDict, SecretStr, field_validator
from yarl import URL

from healthguard.adapters.sources.base import Sink
from healthguard.model.durations import format_duration
from healthguard.model.errors import UserError
from healthguard.model.text import decode, one_line
from healthguard.yamlconf.fields import Duration, RelativePath, Section

log = structlog.get_logger()

_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")


def _positive(seconds: float) -> float:
    if seconds <= 0:
        raise ValueError("it must be longer than 0s")
    return seconds


Period = Annotated[Duration, AfterValidator(_positive)]


class HttpSettings(Section):
    model_config = ConfigDict(hide_input_in_errors=True)

    interval: Period | None = None
    """How often to poll. Default: the controller's `interval`."""
    timeout: Period = 10.0
    """How long one request may take."""
    token_file: RelativePath | None = None
    """Holds a bearer token. It is read for each request, so it can be rotated."""
    headers: dict[str, SecretStr] = {}
    """Sent with each request."""
    ca_file: RelativePath | None = None
    """The certificates to trust, in place of the system's."""

    @field_validator("headers")
    @classmethod
    def _sendable(cls, headers: dict[str, SecretStr]) -> dict[str, SecretStr]:
        for name, value in headers.items():
            if not _HEADER_NAME.fullmatch(name):
                raise ValueError("a header's name may hold only letters, digits and hyphens")
            if not value.get_secret_value().isprintable():
                raise ValueError(f"the value of the header '{name}' holds a line break or a control character")
        return headers


@dataclass(frozen=True)
class Address:
    url: URL = field(repr=False)
    """Without user and password."""
    name: str
    """Safe to show: it lacks the query too."""
    password: str = field(default="", repr=False)
    basic: str = field(default="", repr=False)
    """User and password as HTTP sends them."""

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Raises ValueError with a cause that does not repeat the URL."""
        if not text.lower().startswith(("http://", "https://")):
            raise ValueError("a URL must start with http:// or https://")
        try:
            url = URL(text)
            usable = url.host and url.port and not re.search(r"\s", text)
        except ValueError:
            usable = False
        if not usable:
            raise ValueError("a URL needs a host name, a port from 1 to 65535 if it has one, and no spaces")
        login = f"{url.user or ''}:{url.password or ''}" if url.user or url.password else ""
        bare = url.with_user(None).with_fragment(None)
        return cls(bare, str(bare.with_query(None)), url.password or "", base64.b64encode(login.encode()).decode())


class FetchError(Exception):
    """Its text is the cause, and is safe to show."""


class Transient(FetchError):
    """Asking again at once may work."""


class TimedOut(FetchError):
    pass


class TooLarge(FetchError):
    pass


@dataclass(frozen=True)
class Reply:
    status: int
    body: bytearray
    framed: bool
    """The server said where the body ends, so a body that was cut short would have been noticed."""


class Client:
    """One source's way to its servers. Raises UserError if `ca_file` cannot be used."""

    def __init__(self, settings: HttpSettings, max_bytes: int, headers: Mapping[str, str]) -> None:
        self._token_file = settings.token_file
        self._max_bytes = max_bytes
        own = {name.title(): value.get_secret_value() for name, value in settings.headers.items()}
        self._headers = {"User-Agent": "healthguard", **headers, **own}
        self._secrets = [value.split()[-1] for value in own.values() if value.strip()]
        self._token = ""
        try:
            self.tls = ssl.create_default_context(cafile=settings.ca_file) if settings.ca_file else None
        except OSError as error:
            cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
            raise UserError(f"cannot use the ca_file {settings.ca_file}: {cause}") from None

    def session(self, keep_for: float | None) -> aiohttp.ClientSession:
        """`keep_for` is how long an idle connection stays open; None closes each after its request."""
        tls = self.tls or True
        if keep_for is None:
            connector = aiohttp.TCPConnector(limit=0, ssl=tls, ttl_dns_cache=120, force_close=True)
        else:
            connector = aiohttp.TCPConnector(limit=0, ssl=tls, ttl_dns_cache=120, keepalive_timeout=keep_for)
        return aiohttp.ClientSession(connector=connector, headers=self._headers, cookie_jar=aiohttp.DummyCookieJar())

    async def fetch(
        self, session: aiohttp.ClientSession, address: Address, timeout: float, form: Mapping[str, str] | None = None
    ) -> Reply:
        """A GET, or a POST of `form`. Raises FetchError when no whole reply arrives."""
        try:
            async with session.request(
                "GET" if form is None else "POST",
                address.url,
                data=form,
                headers=self._authorization(address),
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=timeout, ceil_threshold=timeout + 1),
            ) as response:
                body = bytearray()
                while chunk := await response.content.readany():
                    body += chunk
                    if len(body) > self._max_bytes:
                        raise TooLarge(f"the reply is larger than {self._max_bytes >> 20} MiB")
                framed = "Content-Length" in response.headers or "Transfer-Encoding" in response.headers
                return Reply(response.status, body, framed)
        except TimeoutError:
            raise TimedOut(f"no whole reply within {format_duration(timeout)}") from None
        except (aiohttp.ClientError, OSError) as error:
            raise _explained(error) from None

    def redact(self, text: str, address: Address) -> str:
        """A server's own words, without anything secret that it may have been sent."""
        secrets = [*self._secrets, self._token, address.basic, address.password, *address.url.query.values()]
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            text = text.replace(secret, "***")
        return one_line(text, 300)

    def _authorization(self, address: Address) -> dict[str, str] | None:
        if self._token_file is None:
            return {"Authorization": f"Basic {address.basic}"} if address.basic else None
        try:
            self._token = decode(self._token_file.read_bytes()).strip()
        except OSError as error:
            raise FetchError(f"cannot read the token_file {self._token_file}: {error.strerror}") from None
        if not self._token or not self._token.isprintable():
            raise FetchError(f"the token_file {self._token_file} must hold one line, the token")
        return {"Authorization": f"Bearer {self._token}"}


def _explained(error: Exception) -> FetchError:
    """aiohttp's own messages can repeat the URL and the headers, so none is passed on."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        reason = getattr(error.certificate_error, "verify_message", "it cannot be verified")
        return FetchError(f"the server's certificate is not trusted ({reason}); see `ca_file`")
    if isinstance(error, aiohttp.ClientSSLError):
        return FetchError("the TLS handshake failed; does the server speak plain http?")
    if isinstance(error, aiohttp.ClientConnectorError):
        code = error.os_error.errno or 0
        reason = os.strerror(code) if code > 0 else error.os_error.strerror or "no address answered"
        return Transient(f"cannot connect: {reason}")
    if isinstance(error, aiohttp.ClientResponseError):
        return FetchError("the reply is not HTTP")
    return Transient("the connection broke before the reply was whole")


def refusal(status: int) -> str:
    """An HTTP status, with what to look at."""
    if status in (401, 403):
        return f"HTTP {status}; check `token_file` and `headers`"
    if 300 <= status < 400:
        return f"HTTP {status}; redirects are not followed, so give the final URL"
    return f"HTTP {status}"


class Health:
    """Tells the sink the outcome of each poll of one target, and the log each change."""

    def __init__(self, sink: Sink, target: str) -> None:
        self._sink = sink
        self._target = target
        self._cause: str | None = None

    def set(self, cause: str | None) -> None:
        if cause and not self._cause:
            log.warning("source target is failing", target=self._target, cause=cause)
        elif self._cause and not cause:
            log.info("source target is back", target=self._target)
        self._cause = cause
        self._sink.health(self._target, cause)

    def crashed(self, error: Exception) -> None:
        """For an error that is ours, not the target's. Polling goes on."""
        cause = f"internal error ({type(error).__name__}); see the log"
        if cause != self._cause:
            log.error("polling failed", target=self._target, exc_info=error)
        self.set(cause)
