"""JSON calls to a ticket system, and the settings that all of them have.

Only a write can raise Refused, because a read that fails says nothing about the message. A service's error text is
quoted only from the fields that it documents, and with the credential taken out.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from base64 import b64encode
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal, Self, TypeVar
from urllib.parse import urlencode, urlsplit

import msgspec
from pydantic import AfterValidator, Field, field_validator, model_validator

from healthguard.adapters.http import redact
from healthguard.adapters.notifiers import secrets
from healthguard.adapters.notifiers.base import NotifierSettings, Refused, Retry, Url
from healthguard.adapters.notifiers.http import NotifierClient, ServiceReply
from healthguard.adapters.notifiers.tickets import Clock, NotCarriedOut, Sleep, TicketNotifier, TicketSystem, digest
from healthguard.model.checkup import DoctorProblem
from healthguard.yamlconf.fields import Duration, RelativePath

T = TypeVar("T")

MAX_PAGES = 100
_LONGEST_PAUSE = 3600.0


class TicketSettings(NotifierSettings):
    SECRET: ClassVar[tuple[str, ...]] = ("token",)
    """Each name stands for two keys, such as `token_file` and `token_env`. Exactly one key must be given."""
    PROBE_NOTE = ""

    url: Url = Field(repr=False)
    token_file: RelativePath | None = None
    """A file with the token."""
    token_env: str | None = None
    """Or the name of an environment variable that holds it."""
    ca_file: RelativePath | None = None
    """PEM certificates to trust in destination of the system's."""
    on_resolve: Literal["comment", "close"] = "comment"
    """Whether recovery only comments on the ticket, or closes it too."""
    search_lag: Duration | None = None
    """How long a new ticket may stay out of the service's search."""

    @field_validator("url")
    @classmethod
    def _base(cls, url: str) -> str:
        if "@" in urlsplit(url).netloc or "?" in url or "#" in url:
            raise ValueError("write the service's address alone, with no user, password or query")
        return url.rstrip("/")

    @model_validator(mode="after")
    def _one_secret(self) -> Self:
        keys = [f"{stem}_{source}" for stem in self.SECRET for source in ("file", "env")]
        given = [key for key in keys if getattr(self, key) is not None]
        if len(given) != 1:
            raise ValueError(f"give exactly one of {', '.join(f'`{key}`' for key in keys)}")
        name = getattr(self, given[0])
        # An error about a missing variable names it, so a secret written here by mistake would be logged.
        if given[0].endswith("_env") and not (name.isidentifier() and name.isupper()):
            raise ValueError(f"`{given[0]}` takes an environment variable's name, in capitals, not the secret itself")
        return self

    def secret(self) -> str:
        for stem in self.SECRET:
            if path := getattr(self, f"{stem}_file"):
                return secrets.from_file(f"{stem}_file", path)
        key = next(f"{stem}_env" for stem in self.SECRET if getattr(self, f"{stem}_env"))
        return secrets.from_environment(key, getattr(self, key))

    def default_search_lag(self) -> float:
        return 30.0

    @abstractmethod
    def system(self, clock: Clock, sleep: Sleep) -> TicketSystem: ...

    async def probe(self, name: str) -> list[DoctorProblem]:
        await self.system(time.time, asyncio.sleep).find("healthguard-doctor")  # No ticket has this tag.
        return []

    def build(self, clock: Clock = time.time, sleep: Sleep = asyncio.sleep) -> TicketNotifier:
        self.secret()
        destination = digest(self.type, *(getattr(self, key) for key in self.DESTINATION))
        search_lag = self.timeout + (self.default_search_lag() if self.search_lag is None else self.search_lag)
        return TicketNotifier(self.system(clock, sleep), destination, self.on_resolve == "close", search_lag, clock)


def without_fields(*ours: str) -> AfterValidator:
    """A validator for a ticket's extra fields, which may not include those that healthguard writes."""

    def check(fields: dict[str, Any]) -> dict[str, Any]:
        if taken := sorted(fields.keys() & ours):
            raise ValueError(f"the field '{taken[0]}' is written by healthguard, and cannot be set here")
        return fields

    return AfterValidator(check)


class TicketApi(ABC):
    """The HTTP calls to one ticket system. A subclass interprets that system's errors and rate limits."""

    HEADERS: ClassVar[dict[str, str]] = {"Accept": "application/json"}

    def __init__(self, settings: TicketSettings, base: str, user: str | None, clock: Clock) -> None:
        """With a user, authentication is basic; without, the secret is a bearer token."""
        self._client = NotifierClient(settings.timeout, settings.ca_file)
        self._secret, self._base, self._user, self._clock = settings.secret, base, user, clock
        self._paused = 0.0, ""

    @abstractmethod
    def error_text(self, failure: Any) -> str:
        """The service's own words, from the JSON of an error reply. It may raise if the JSON has another shape."""

    def pause(self, reply: ServiceReply) -> float | None:
        """How many seconds the service wants us to wait after this error reply."""
        return reply.retry_after

    async def read(self, path: str, shape: type[T], query: Mapping[str, object] | None = None, body: Any = None) -> T:
        """A GET, or with a body a search by POST."""
        return parse(await self.fetch(path, query, body), shape)

    async def fetch(
        self, path: str, query: Mapping[str, object] | None = None, body: Any = None, allow: tuple[int, ...] = ()
    ) -> ServiceReply:
        """`allow` lists the failing statuses that the caller deals with."""
        try:
            return await self._call("GET" if body is None else "POST", path, query, body, allow)
        except Refused as error:
            raise Retry(str(error)) from None

    async def write(self, method: str, path: str, body: Any, query: Mapping[str, object] | None = None) -> ServiceReply:
        return await self._call(method, path, query, body, ())

    async def _call(
        self, method: str, path: str, query: Mapping[str, object] | None, body: Any, allow: tuple[int, ...]
    ) -> ServiceReply:
        # A rate limit can last an hour, which is longer than the dispatcher waits between attempts.
        until, text = self._paused
        if 0 < (left := until - self._clock()) <= _LONGEST_PAUSE:
            raise NotCarriedOut(text, left)
        try:
            secret = await secrets.reread(self._secret, self._client.timeout)
        except Retry as error:
            raise NotCarriedOut(str(error)) from None
        credential = b64encode(f"{self._user}:{secret}".encode()).decode() if self._user else secret
        headers = self.HEADERS | {"Authorization": f"{'Basic' if self._user else 'Bearer'} {credential}"}
        url = self._base + path + (f"?{urlencode(query)}" if query else "")
        reply = await self._client.request(method, url, None if body is None else msgspec.json.encode(body), headers)
        if reply.status not in allow:
            self._check(reply, (credential, secret))
        return reply

    def _check(self, reply: ServiceReply, hidden: tuple[str, ...]) -> None:
        try:
            words = self.error_text(msgspec.json.decode(reply.excerpt))
        except (msgspec.DecodeError, LookupError, TypeError, AttributeError):
            words = ""
        try:
            reply.check(redact(words, hidden))
        except Retry as error:
            pause = self.pause(reply)
            if pause:
                self._paused = self._clock() + min(pause, _LONGEST_PAUSE), str(error)
            # After a 5xx, the service behind a gateway may have done the work all the same.
            raise (NotCarriedOut if reply.status < 500 else Retry)(str(error), pause or error.after) from None


def parse(reply: ServiceReply, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(reply.body, type=shape)
    except msgspec.DecodeError:
        raise Retry(f"HTTP {reply.status}, but not the service's usual answer; check `url`") from None


def page_numbers() -> Iterator[int]:
    """Counts the pages of a search from 0. Raises Retry if the caller is still asking after MAX_PAGES."""
    yield from range(MAX_PAGES)
    raise Retry(f"the search for an existing ticket had not ended after {MAX_PAGES} pages")
