"""The contract between the courier and a service, and the settings that every notifier has."""

import hashlib
from abc import abstractmethod
from collections.abc import Mapping
from pathlib import PurePath
from typing import Annotated, Any, ClassVar, Protocol, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    WithJsonSchema,
    model_validator,
)

from healthguard.model.checkup import DoctorProblem
from healthguard.model.errors import did_you_mean
from healthguard.model.findings import Severity
from healthguard.model.messages import Message
from healthguard.model.routes import Route
from healthguard.plugins import PluginSettings
from healthguard.yamlconf.fields import Duration, OneOrMany
from healthguard.yamlconf.hours import HoursSection
from healthguard.yamlconf.selectors import Pattern, SelectorSection


class Retry(Exception):
    """It may work later. `after` is how many seconds the service asked to be left alone."""

    def __init__(self, cause: str, after: float | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.after = after


class Refused(Exception):
    """The service will never take this message."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause


class Notifier(Protocol):
    async def send(self, message: Message) -> None:
        """One attempt, which ends within the notifier's timeout. The same message may be sent again.

        Raises Retry or Refused. Their cause is logged and shown, so it holds no secret and no URL.
        """


def check_url(url: str) -> str:
    """Raises ValueError, without quoting the URL: it may be a secret."""
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not url.isprintable() or " " in url:
        raise ValueError("not a URL; write http:// or https:// and a host, with no spaces")
    return url


_TOLD = [Severity.TICKET.value, Severity.PAGE.value]


def _severities(value: Any) -> list[Any]:
    words = list(value) if isinstance(value, list | tuple) else [value]
    if not words:
        raise ValueError("with no severity the notifier would get nothing; write ticket, page or both")
    for word in words:
        if word == Severity.INFO:
            raise ValueError("nobody is told about `info` findings; write ticket, page or both")
        if word not in _TOLD:
            raise ValueError(f"'{word}' is neither ticket nor page{did_you_mean(str(word), _TOLD)}")
    return words


def _positive(seconds: float) -> float:
    if seconds <= 0:
        raise ValueError("the timeout must be longer than 0")
    return seconds


Url = Annotated[str, AfterValidator(check_url)]

Severities = Annotated[
    list[Severity],
    BeforeValidator(_severities),
    WithJsonSchema({"anyOf": [{"enum": [*_TOLD]}, {"type": "array", "items": {"enum": [*_TOLD]}, "minItems": 1}]}),
]


class NotifierSettings(PluginSettings):
    """The base of every entry under `notify`. A subclass adds its keys, and implements `build`."""

    GROUP = "healthguard.notifiers"
    PROBE_NOTE: ClassVar[str] = "settings only"
    """What `doctor` says about the reach of `probe`, after the notifier's name. Empty if the credential is tried."""
    DESTINATION: ClassVar[tuple[str, ...]] = ()
    """The keys that say where messages go."""

    name: str | None = Field(default=None, pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$", max_length=63)
    """Names its queue, in `status` and the logs. With a name, waiting messages follow a change of destination."""
    severity: Severities
    """The incidents that it gets: `ticket`, `page` or both."""
    capacity: bool = False
    """It is told of teams at their quota, and then of faults only if `severity` is written."""
    rules: OneOrMany[Pattern] | None = None
    """Only these rules' findings; * and ? are wildcards."""
    match: SelectorSection | None = None
    """Only findings on these nodes, or that hit these teams."""
    exclude: SelectorSection | None = None
    hours: HoursSection | None = None
    """Outside them, news waits until they begin."""
    timeout: Annotated[Duration, AfterValidator(_positive)] = 10.0
    """For one attempt."""

    _destination: str = PrivateAttr("")

    @model_validator(mode="wrap")
    @classmethod
    def _remember_destination(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Keeps paths as they were written, before the configuration's folder is put in front of them."""
        settings = validate(data)
        if isinstance(data, Mapping):
            settings._destination = "\n".join(
                f"{key}={_canonical(key, data[key])}" for key in cls.DESTINATION if data.get(key) is not None
            )
        return settings

    @property
    def channel(self) -> str:
        """The name of its queue in the outbox, which must be the same after a restart."""
        return self.name or f"{self.type}-{hashlib.sha256(self._destination.encode()).hexdigest()[:8]}"

    @property
    def takes_faults(self) -> bool:
        return not self.capacity or "severity" in self.model_fields_set

    @property
    def route(self) -> Route:
        match, exclude = (section.compile() if section else None for section in (self.match, self.exclude))
        hours = self.hours.compile() if self.hours else None
        return Route(frozenset(self.severity), self.rules or (), match, exclude, hours)

    @abstractmethod
    def build(self) -> Notifier:
        """Raises UserError if a secret is missing or unusable. Contacts nobody."""

    async def probe(self, name: str) -> list[DoctorProblem]:
        """Tells `doctor` whether the service can be reached, without sending it a message. `name` is for the texts.

        It is called only if `build` has worked. It may raise Retry, Refused or HttpError. By default it checks nothing.
        """
        return []


def _canonical(key: str, written: Any) -> str:
    if key == "url":
        parts = urlsplit(str(written))
        return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    return str(PurePath(written) if key.endswith("_file") else written)
