"""PagerDuty's Events API v2: a firing message triggers an alert, and a resolved one resolves it.

The incident's key is the `dedup_key`, so a message that is sent twice pages once. A 202 means only that PagerDuty
queued the event. A resolve that is sent with another routing key than its trigger is silently dropped.
"""

import hashlib
import re
from datetime import UTC, datetime
from typing import Any, Literal, Self

import msgspec
from pydantic import Field, model_validator

from healthguard.adapters.http import redact
from healthguard.adapters.notifiers import secrets
from healthguard.adapters.notifiers.base import Notifier, NotifierSettings, Retry, Severities, Url
from healthguard.adapters.notifiers.details import cut, describe, omission, runbook_link
from healthguard.adapters.notifiers.http import NotifierClient
from healthguard.adapters.notifiers.probe import CONNECTION_ONLY, probe_connection
from healthguard.model.checkup import DoctorProblem, Level
from healthguard.model.findings import Severity
from healthguard.model.hosts import fold
from healthguard.model.messages import Message
from healthguard.model.text import one_line
from healthguard.yamlconf.fields import RelativePath

_KEY_LENGTH = 32
_SUMMARY = 1024
_FIELD = 255
# With the bounds on a finding's lines, this keeps an event under 512 KB even at four bytes a character.
_FINDINGS = 8
_SEVERITIES = {Severity.PAGE: "critical", Severity.TICKET: "warning", Severity.INFO: "info"}
_ABOUT_THE_KEY = re.compile(r"routing[ _]key", re.IGNORECASE)


class PagerDutySettings(NotifierSettings):
    DESTINATION = ("url", "routing_key_file", "routing_key_env")
    PROBE_NOTE = CONNECTION_ONLY

    type: Literal["pagerduty"]
    severity: Severities = [Severity.PAGE]
    routing_key_file: RelativePath | None = None
    """A file with the service's 32-character integration key."""
    routing_key_env: str | None = None
    """Or the name of an environment variable that holds it."""
    url: Url = Field(default="https://events.pagerduty.com/v2/enqueue", repr=False)
    """For the EU region, or a relay."""

    @model_validator(mode="after")
    def _one_key(self) -> Self:
        if (self.routing_key_file is None) == (self.routing_key_env is None):
            raise ValueError("give exactly one of `routing_key_file` and `routing_key_env`")
        if re.fullmatch(r"[0-9a-f]{32}|R[0-9A-Z]{31}", self.routing_key_env or ""):
            raise ValueError("`routing_key_env` takes the name of an environment variable, not the key itself")
        return self

    def routing_key(self) -> str:
        if self.routing_key_file:
            return secrets.from_file("routing_key_file", self.routing_key_file)
        return secrets.from_environment("routing_key_env", self.routing_key_env or "")

    async def probe(self, name: str) -> list[DoctorProblem]:
        problems = []
        if len(self.routing_key()) != _KEY_LENGTH:
            summary = f"{name}: the routing key does not have {_KEY_LENGTH} characters"
            fix = "use the integration key of an Events API v2 integration, not a REST API key"
            problems.append(DoctorProblem(Level.WARNING, "notifier.secret", summary, fix))
        return problems + await probe_connection(name, self.url, None, self.timeout)

    def build(self) -> Notifier:
        self.routing_key()
        return PagerDuty(self, NotifierClient(self.timeout))


class PagerDuty:
    def __init__(self, settings: PagerDutySettings, client: NotifierClient) -> None:
        self._settings = settings
        self._client = client

    async def send(self, message: Message) -> None:
        key = await secrets.reread(self._settings.routing_key, self._client.timeout)
        reply = await self._client.post(self._settings.url, msgspec.json.encode({"routing_key": key} | event(message)))
        # PagerDuty answers a wrong key with 400, as it does a bad event. A key can be fixed, so this is retried.
        if reply.status == 400 and _ABOUT_THE_KEY.search(_error_text(reply.excerpt) or reply.excerpt):
            length = "" if len(key) == _KEY_LENGTH else f", which has {len(key)} characters instead of {_KEY_LENGTH}"
            raise Retry(f"HTTP 400: PagerDuty does not accept the routing key{length}")
        reply.check(redact(_error_text(reply.excerpt), [key]) if reply.status == 400 else "")


def event(message: Message) -> dict[str, Any]:
    """The request's body, without the routing key."""
    dedup_key = message.key
    if len(dedup_key.encode()) > _FIELD:
        dedup_key = f"{_cut(dedup_key, _FIELD - 33)}-{hashlib.sha256(dedup_key.encode()).hexdigest()[:32]}"
    if message.status == "resolved":
        return {"event_action": "resolve", "dedup_key": dedup_key}

    nodes = fold(message.nodes)
    payload: dict[str, Any] = {
        "summary": _cut(message.summary, _SUMMARY) or _cut(message.key, _SUMMARY),
        "source": _cut(nodes or message.cluster, _FIELD) or "healthguard",
        "severity": _SEVERITIES[message.severity],
        "timestamp": datetime.fromtimestamp(message.time, UTC).isoformat(timespec="milliseconds"),
        "group": _cut(message.cluster, _FIELD),
        "custom_details": _details(message, nodes),
    }
    if message.findings:
        first = message.findings[0]
        payload["class"] = _cut(first.rule, _FIELD)
        payload["component"] = _cut(first.evidence.gpu.label if first.evidence.gpu else first.subject, _FIELD)
    trigger = {"event_action": "trigger", "dedup_key": dedup_key, "client": "healthguard", "payload": payload}
    targets = {"Open in healthguard": message.link, "Runbook": runbook_link(message)}
    links = [{"href": href, "text": text} for text, href in targets.items() if href]
    return trigger | ({"links": links} if links else {}) | ({"client_url": message.link} if message.link else {})


def _details(message: Message, nodes: str) -> dict[str, Any]:
    """The finding that matters most is at the top level, where a phone shows it as a table."""
    shown = [describe(finding, message) for finding in message.findings[:_FINDINGS]]
    details: dict[str, Any] = (shown[0] if shown else {}) | {"cluster": _cut(message.cluster, _FIELD)}
    if message.test:
        details["test"] = "This is a drill. Nothing is wrong, and no node was touched."
    if len(message.nodes) > 1:
        details["all nodes"] = _cut(f"{len(message.nodes)}: {nodes}", 4096)
    if shown[1:]:
        details["other findings"] = shown[1:]
    if left_out := omission(message, _FINDINGS):
        details["not shown"] = left_out.removeprefix("Not shown: ")
    return details


def _cut(text: str, limit: int) -> str:
    """One line that fits whether PagerDuty counts characters or bytes."""
    return cut(one_line(text, limit), limit)


class _Failure(msgspec.Struct):
    message: str = ""
    errors: list[str] = []


def _error_text(body: str) -> str:
    """PagerDuty's own words. A body of any other shape may come from a proxy, and may echo the request."""
    try:
        failure = msgspec.json.decode(body, type=_Failure)
    except msgspec.DecodeError:
        return ""
    return "; ".join(failure.errors) or failure.message
