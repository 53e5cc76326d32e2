"""What the exporter and Prometheus sources share: their access settings, their client, and each target's health."""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import structlog
from pydantic import SecretStr, field_validator
from yarl import URL

from healthguard.adapters.http import HttpClient, HttpError, HttpReply, load_ca, redact
from healthguard.adapters.sources.base import Period, Sink, SourceSettings
from healthguard.model.text import decode, format_duration
from healthguard.yamlconf.fields import RelativePath, Section

log = structlog.get_logger()

_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")


class HttpAccess(Section):
    """The keys that say how to authenticate to a server, and how to trust it."""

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


class HttpSettings(HttpAccess, SourceSettings):
    """The keys of a source that is read over HTTP."""

    timeout: Period = 10.0
    """How long one request may take."""


@dataclass(frozen=True)
class ServerUrl:
    """A configured URL, with its secret parts kept apart from the name that is shown."""

    url: URL = field(repr=False)
    """The URL without its user and password."""
    name: str
    """The URL without its query either, which makes it safe to show."""
    password: str = field(default="", repr=False)
    basic: str = field(default="", repr=False)
    """User and password as HTTP sends them."""

    @classmethod
    def parse(cls, text: str) -> "ServerUrl":
        """Raises ValueError with a text that does not repeat the URL."""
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
    """A poll gave nothing. The text says why, and is safe to show."""


class TransientFetchError(FetchError):
    """Asking again at once may work."""


class FetchTimeout(FetchError):
    pass


class ReplyTooLarge(FetchError):
    pass


class SourceClient:
    """One source's use of the HTTP client. It adds the source's credentials, and says what to check after a failure.

    Use it with `async with`. An idle connection stays open for `keep_alive` seconds; 0 closes each after its request.
    Making one raises UserError if `ca_file` cannot be used.
    """

    def __init__(self, settings: HttpAccess, max_bytes: int, keep_alive: float, headers: Mapping[str, str]) -> None:
        own = {name.title(): value.get_secret_value() for name, value in settings.headers.items()}
        self._secrets = [value.split()[-1] for value in own.values() if value.strip()]
        self._token_file = settings.token_file
        self._token = ""
        self.tls = load_ca(settings.ca_file)
        self._http = HttpClient(max_bytes=max_bytes, headers={**headers, **own}, keep_alive=keep_alive)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.close()

    async def fetch(self, address: ServerUrl, timeout: float, form: Mapping[str, str] | None = None) -> HttpReply:
        """A GET, or a POST of `form` that only reads. Raises FetchError when no whole reply arrives."""
        method, headers = "GET" if form is None else "POST", self._authorization(address)
        try:
            return await self._http.request(
                method, address.url, data=form, headers=headers, timeout=timeout, ssl=self.tls, writes=False
            )
        except HttpError as error:
            raise _fetch_error(error, timeout) from None

    def redact(self, text: str, address: ServerUrl) -> str:
        """A server's own words, without any secret that it was sent."""
        return redact(text, [*self._secrets, self._token, address.basic, address.password, *address.url.query.values()])

    def _authorization(self, address: ServerUrl) -> dict[str, str] | None:
        if self._token_file is None:
            return {"Authorization": f"Basic {address.basic}"} if address.basic else None
        try:
            self._token = decode(self._token_file.read_bytes()).strip()
        except OSError as error:
            raise FetchError(f"cannot read the token_file {self._token_file}: {error.strerror}") from None
        if not self._token or not self._token.isprintable():
            raise FetchError(f"the token_file {self._token_file} must hold one line, the token")
        return {"Authorization": f"Bearer {self._token}"}


def _fetch_error(error: HttpError, timeout: float) -> FetchError:
    match error.kind:
        case "timeout":
            return FetchTimeout(f"no whole reply within {format_duration(timeout)}")
        case "too_large":
            return ReplyTooLarge(str(error))
        case "certificate":
            return FetchError(f"the server's certificate is not trusted ({error.detail}); see `ca_file`")
        case "handshake":
            return FetchError(f"{error}; does the server speak plain http?")
        case "not_http":
            return FetchError("the reply is not HTTP")
        case "lost":
            return TransientFetchError("the connection broke before the reply was whole")
    return TransientFetchError(str(error))


def describe_status(status: int) -> str:
    """An HTTP status as text, with advice on what to check."""
    if status in (401, 403):
        return f"HTTP {status}; check `token_file` and `headers`"
    if 300 <= status < 400:
        return f"HTTP {status}; redirects are not followed, so give the final URL"
    return f"HTTP {status}"


class TargetHealth:
    """Tells the sink how each poll of one target went, and logs when the target fails or recovers."""

    def __init__(self, sink: Sink, target: str) -> None:
        self._sink = sink
        self._target = target
        self._error: str | None = None

    def set(self, error: str | None) -> None:
        if error and not self._error:
            log.warning("source target is failing", target=self._target, cause=error)
        elif self._error and not error:
            log.info("source target is back", target=self._target)
        self._error = error
        self._sink.health(self._target, error)

    def crashed(self, error: Exception) -> None:
        """Reports a bug of ours, as opposed to a failure of the target. Polling goes on."""
        text = f"internal error ({type(error).__name__}); see the log"
        if text != self._error:
            log.error("polling failed", target=self._target, exc_info=error)
        self.set(text)
