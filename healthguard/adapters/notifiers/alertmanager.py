"""Alertmanager's API v2. Alertmanager resolves an alert that is not repeated, so this notifier repeats its alerts.

An alert is identified by its labels, so they hold only what cannot change. An incident's main rule and its nodes can
change, so they are annotations. A message counts as delivered once one replica has it, and the repeats bring the other
replicas up to date. Repeats do not pass through the outbox and are not stored: after a restart, the controller gives
the open incidents to `resend`.
"""

import asyncio
import math
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

import msgspec
from pydantic import Field, field_validator, model_validator

from healthguard.adapters.notifiers import secrets
from healthguard.adapters.notifiers.base import Notifier, NotifierSettings, Refused, Retry, Url
from healthguard.adapters.notifiers.details import cut, describe, omission, runbook_link, unmention
from healthguard.adapters.notifiers.http import NotifierClient
from healthguard.adapters.notifiers.probe import unreachable
from healthguard.model.checkup import DoctorProblem, Level
from healthguard.model.findings import Severity
from healthguard.model.hosts import fold
from healthguard.model.messages import Message
from healthguard.model.text import format_duration, one_line
from healthguard.yamlconf.fields import Duration, OneOrMany, RelativePath, at_least

ALERTNAME = "HealthguardIncident"
LONGEST_GAP = 60.0
"""The most seconds between repeats, so that a replica which has restarted soon has the open alerts again."""
_PATH = "/api/v2/alerts"
_OWN_LABELS = ("alertname", "cluster", "incident", "severity", "test")
_BATCH = 64
_BATCH_BYTES = 256 * 1024
_DESCRIPTION_BYTES = 64 * 1024
_FINDINGS = 3

_Failure = Retry | Refused | None


class AlertmanagerSettings(NotifierSettings):
    DESTINATION = ("url",)
    PROBE_NOTE = ""

    type: Literal["alertmanager"]
    url: OneOrMany[Url] = Field(repr=False)
    """The base URL of each replica, not of a load balancer."""
    labels: dict[str, str] = {}
    """Added to every alert."""
    expire_after: Annotated[Duration, at_least("1s")] = 900.0
    """How long an alert outlives a controller that has stopped repeating it."""
    token_file: RelativePath | None = None
    """A file with a bearer token."""
    ca_file: RelativePath | None = None
    """PEM certificates to trust in place of the system's."""

    @field_validator("labels")
    @classmethod
    def _usable(cls, labels: dict[str, str]) -> dict[str, str]:
        for name in labels:
            if not re.fullmatch(r"(?!__)[A-Za-z_]\w*", name, re.ASCII):
                raise ValueError(f"'{name}' is no label name; use letters, digits and underscores")
            if name in _OWN_LABELS:
                raise ValueError(f"the label '{name}' is set by healthguard; choose another name")
        return labels

    @model_validator(mode="after")
    def _one_credential(self) -> Self:
        if self.token_file and any("@" in urlsplit(url).netloc for url in self.url):
            raise ValueError("give only one of `token_file` and a user in the URL")
        return self

    @property
    def channel(self) -> str:
        """It does not depend on the URLs, so that waiting messages survive a change of the replicas."""
        return self.name or self.type

    def headers(self) -> dict[str, str]:
        if self.token_file is None:
            return {}
        return {"Authorization": f"Bearer {secrets.from_file('token_file', self.token_file)}"}

    async def probe(self, name: str) -> list[DoctorProblem]:
        """Lists the alerts of each replica. A replica that fails is an error only if all of them do."""
        client = NotifierClient(self.timeout, self.ca_file)

        async def error_of(url: str) -> str | None:
            parts = urlsplit(endpoint(url))
            query = "&".join(filter(None, [parts.query, f"filter=alertname%3D{ALERTNAME}"]))
            try:
                reply = await client.request("GET", parts._replace(query=query).geturl(), None, self.headers())
                reply.check()
            except (Retry, Refused) as error:
                return str(error)
            return None if reply.body.lstrip().startswith(b"[") else "the answer is not Alertmanager's"

        errors = await asyncio.gather(*map(error_of, self.url))
        level = Level.ERROR if all(errors) else Level.WARNING
        return [
            unreachable(level, f"{name}, replica {number}" if len(errors) > 1 else name, error)
            for number, error in enumerate(errors, 1)
            if error
        ]

    def build(self) -> Notifier:
        self.headers()
        return Alertmanager(self, NotifierClient(self.timeout, self.ca_file))


@dataclass
class _Alert:
    message: Message
    started: float
    ended: float | None = None


class Alertmanager:
    def __init__(
        self, settings: AlertmanagerSettings, client: NotifierClient, clock: Callable[[], float] = time.time
    ) -> None:
        """`clock` is the wall clock, since Alertmanager compares our times with its own."""
        self._settings, self._client, self._clock = settings, client, clock
        self._incidents: dict[str, dict[Severity, _Alert]] = {}
        self._replicas = [_Replica(partial(self._post, endpoint(url))) for url in settings.url]

    @property
    def error(self) -> str | None:
        """Why a replica did not take its last request."""
        errors = [
            f"replica {number}: {replica.failure}" if len(self._replicas) > 1 else str(replica.failure)
            for number, replica in enumerate(self._replicas, 1)
            if replica.failure
        ]
        return "; ".join(errors) or None

    async def send(self, message: Message) -> None:
        self.remember(message)
        waiting = {replica.push([message.key]) for replica in self._replicas}
        failures = []
        try:
            async with asyncio.timeout(self._client.timeout):
                while waiting:
                    done, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
                    failures += [outcome.result() for outcome in done]
                    if None in failures:
                        return
        except TimeoutError:
            raise Retry(f"no answer within {format_duration(self._client.timeout)}") from None
        text = self.error or str(failures[0])
        pauses = [failure.after for failure in failures if isinstance(failure, Retry)]
        if not pauses:
            raise Refused(text)
        raise Retry(text, min(pauses, key=lambda pause: pause or 0.0))

    async def resend(self, firing: Iterable[tuple[Message, float]], health: Callable[[str | None], None]) -> None:
        for message, opened in firing:
            if message.key not in self._incidents:  # What has been sent since the start is newer.
                self.remember(message, opened)
        gap = min(self._settings.expire_after / 4, LONGEST_GAP)
        checks = math.ceil(gap)  # So that `health` is told at least once a second.
        try:
            while True:
                self.refresh()
                for _ in range(checks):
                    await asyncio.sleep(gap / checks)
                    health(self.error)
        finally:
            await self.close()

    def remember(self, message: Message, since: float | None = None) -> None:
        """Takes the message as its incident's state, without sending it."""
        now, alerts = self._clock(), self._incidents.setdefault(message.key, {})
        firing, started = message.status == "firing", min(since or message.time, now)
        own = alerts.get(message.severity)
        if own is None or (firing and own.ended is not None):
            alerts[message.severity] = _Alert(message, started)
        elif firing or own.ended is None:
            own.message = message
        for severity, alert in alerts.items():
            if alert.ended is None and not (firing and severity is message.severity):
                alert.ended = max(now, alert.started)

    def refresh(self) -> None:
        """Repeats the open alerts, and each resolve until its alert would have expired. It waits for no reply."""
        oldest = self._clock() - self._settings.expire_after
        for key, alerts in list(self._incidents.items()):
            for severity, alert in list(alerts.items()):
                # A drill that was cut short must not fire forever.
                last = alert.started if alert.ended is None and alert.message.test else alert.ended
                if last is not None and last < oldest:
                    del alerts[severity]
            if not alerts:
                del self._incidents[key]
        for replica in self._replicas:
            if self._incidents or replica.failure:
                replica.push(self._incidents)

    async def close(self) -> None:
        """Cancels the requests that are in flight."""
        await asyncio.gather(*(replica.close() for replica in self._replicas))

    async def _post(self, url: str, keys: list[str]) -> None:
        """With no keys it posts an empty list, which shows whether the replica is back."""
        headers = await secrets.reread(self._settings.headers, self._client.timeout)
        refused = None
        for start in range(0, len(keys) or 1, _BATCH):
            # The alerts are looked up only now, so that a request which had to wait sends their current state.
            alerts = [alert for key in keys[start : start + _BATCH] for alert in self._incidents.get(key, {}).values()]
            for body in _requests([msgspec.json.encode(self._body(one)) for one in alerts]):
                try:
                    (await self._client.post(url, body, headers)).check()
                except Refused as error:
                    refused = error
        if refused:
            raise refused

    def _body(self, alert: _Alert) -> dict[str, Any]:
        message = alert.message
        own = ALERTNAME, message.cluster, message.key, message.severity.value, "true" if message.test else ""
        labels = self._settings.labels | dict(zip(_OWN_LABELS, own, strict=True))
        ends = self._clock() + self._settings.expire_after if alert.ended is None else alert.ended
        return {
            "labels": {name: value for name, value in labels.items() if value},
            "annotations": _annotations(message),
            "startsAt": _rfc3339(alert.started),
            "endsAt": _rfc3339(max(ends, alert.started)),
        } | ({"generatorURL": message.link} if message.link else {})


class _Replica:
    """Sends one request at a time, so that a repeat never overtakes a resolve. New keys wait for the next."""

    def __init__(self, post: Callable[[list[str]], Awaitable[None]]) -> None:
        self.failure: _Failure = None
        self._post = post
        self._keys: dict[str, None] = {}
        self._next: asyncio.Future[_Failure] | None = None
        self._task: asyncio.Task[None] | None = None

    def push(self, keys: Iterable[str]) -> asyncio.Future[_Failure]:
        self._keys |= dict.fromkeys(keys)
        if self._next is None:
            self._next = asyncio.get_running_loop().create_future()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._drain())
        return self._next

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _drain(self) -> None:
        while (outcome := self._next) is not None:
            keys, self._keys, self._next = list(self._keys), {}, None
            try:
                await self._post(keys)
                self.failure = None
            except (Retry, Refused) as error:
                self.failure = error
            except Exception as error:
                # Nobody awaits this task, and the error's own text might hold a secret.
                self.failure = Retry(f"the notifier failed with {type(error).__name__}")
            outcome.set_result(self.failure)


def _requests(alerts: list[bytes]) -> Iterator[bytes]:
    """JSON arrays of the alerts, each of a bounded size. There is always at least one."""
    batch: list[bytes] = []
    for alert in alerts:
        if batch and sum(map(len, batch)) + len(alert) > _BATCH_BYTES:
            yield b"[%b]" % b",".join(batch)
            batch = []
        batch.append(alert)
    yield b"[%b]" % b",".join(batch)


def endpoint(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(path=parts.path.rstrip("/").removesuffix(_PATH) + _PATH).geturl()


def _annotations(message: Message) -> dict[str, str]:
    """Alertmanager's chat templates pass annotations on unescaped, so mentions are made harmless here."""
    described = [describe(finding, message) for finding in message.findings[:_FINDINGS]]
    paragraphs = ["\n".join(f"{label}: {text}" for label, text in lines.items()) for lines in described]
    if left_out := omission(message, _FINDINGS):
        paragraphs.append(left_out)
    annotations = {
        "summary": one_line(message.summary, 1024),
        "description": cut("\n\n".join(paragraphs), _DESCRIPTION_BYTES),
        "nodes": one_line(fold(message.nodes), 4096),
        "rule": one_line(message.findings[0].rule) if message.findings else "",
    }
    annotations = {name: unmention(text) for name, text in annotations.items()}
    annotations["runbook_url"] = runbook_link(message) or ""
    return {name: text for name, text in annotations.items() if text}


def _rfc3339(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")
