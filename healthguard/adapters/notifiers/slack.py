"""Slack's incoming webhooks: one chat message for each message, at most one a second.

The URL is the secret. Slack gives back no message id and cannot be searched through a webhook, so an update is a new
message, and one whose reply was lost shows twice.
"""

import asyncio
import math
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any, Literal, Self
from urllib.parse import quote

import msgspec
from pydantic import model_validator

from healthguard.adapters.notifiers import secrets
from healthguard.adapters.notifiers.base import Notifier, NotifierSettings, Refused
from healthguard.adapters.notifiers.details import describe, omission, runbook_link, unmention
from healthguard.adapters.notifiers.http import NotifierClient
from healthguard.adapters.notifiers.probe import CONNECTION_ONLY, probe_connection
from healthguard.adapters.notifiers.secrets import VariableName, secret_url
from healthguard.model.checkup import DoctorProblem
from healthguard.model.hosts import fold
from healthguard.model.messages import Message
from healthguard.model.text import one_line
from healthguard.yamlconf.fields import RelativePath

GAP = 1.0
_SECTION = 3000
_VALUE = 1200
_LINK = 1000
_FINDINGS = 3
_RESOLVE_LABELS = ("node", "cleared", "what healthguard did")
"""The lines that a resolve shows. Its summary still describes the fault, so these say how it ended."""
_FINAL = {(403, "action_prohibited"), (404, "channel_not_found"), (410, "channel_is_archived")}
"""The replies that refuse a message. A revoked or mistyped URL is retried, so fixing it delivers the waiting ones."""
_ERROR_CODE = re.compile(r"[a-z]+(_[a-z]+){1,5}")


class SlackSettings(NotifierSettings):
    DESTINATION = ("url_file", "url_env")
    PROBE_NOTE = CONNECTION_ONLY

    type: Literal["slack"]
    url_file: RelativePath | None = None
    """A file with the incoming webhook's URL."""
    url_env: VariableName | None = None
    """Or the name of an environment variable that holds it."""

    @model_validator(mode="after")
    def _one_url(self) -> Self:
        if (self.url_file is None) == (self.url_env is None):
            raise ValueError("give exactly one of `url_file` and `url_env`")
        return self

    def address(self) -> str:
        return secret_url(self.url_file, self.url_env)

    async def probe(self, name: str) -> list[DoctorProblem]:
        return await probe_connection(name, self.address(), None, self.timeout)

    def build(self) -> Notifier:
        self.address()
        return Slack(self, NotifierClient(self.timeout))


class Slack:
    def __init__(
        self,
        settings: SlackSettings,
        client: NotifierClient,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], Awaitable[None]] = asyncio.sleep,
    ) -> None:
        self._settings, self._client, self._clock, self._sleep = settings, client, clock, sleep
        self._lock = asyncio.Lock()
        self._last_sent = -math.inf

    async def send(self, message: Message) -> None:
        url = await secrets.reread(self._settings.address, self._client.timeout)
        async with self._lock:
            await self._sleep(max(0.0, self._last_sent + GAP - self._clock()))
            try:
                reply = await self._client.post(url, msgspec.json.encode(payload(message)))
            finally:
                self._last_sent = self._clock()
        # Only Slack's own error codes are quoted. Any other body may come from a proxy, and may echo the URL.
        code = reply.excerpt.strip()
        code = code if _ERROR_CODE.fullmatch(code) and code not in url else ""
        if (reply.status, code) in _FINAL:
            raise Refused(f"HTTP {reply.status}: {code}")
        reply.check(code)


def payload(message: Message) -> dict[str, Any]:
    firing = message.status == "firing"
    state = message.severity.value.capitalize() if firing else "Now a ticket" if message.goes_on else "Resolved"
    headline = f"*{state}:* {escape(message.summary, _SECTION - 20)}"
    blocks = _sections([headline])
    for finding in message.findings[:_FINDINGS]:
        lines = describe(finding, message).items()
        shown = [(label, text) for label, text in lines if (label != "link" if firing else label in _RESOLVE_LABELS)]
        blocks += _sections([f"*{_label(label)}:* {escape(text, _VALUE)}" for label, text in shown])
    footer = []
    if firing and (left_out := omission(message, _FINDINGS)):
        footer.append(left_out)
    if len(message.nodes) > 1:
        footer.append(f"*All {len(message.nodes)} nodes:* {escape(fold(message.nodes), _VALUE)}")
    links = [_link(message.link, "Open in healthguard"), _link(runbook_link(message) if firing else None, "Runbook")]
    footer += [*filter(None, links), f"Incident {escape(message.key, 300)}"]
    return {"text": headline, "blocks": blocks + _sections(footer), "parse": "none", "unfurl_links": False}


def escape(text: str, limit: int) -> str:
    """One escaped line of at most `limit` UTF-16 units, in which an emoji counts as two."""
    text = unmention(one_line(text, limit)).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    units = text.encode("utf-16-le")
    if len(units) <= 2 * limit:
        return text
    return re.sub(r"&[a-z]*$", "", units[: 2 * (limit - 3)].decode("utf-16-le", errors="ignore")) + "..."


def _label(label: str) -> str:
    return "GPU" if label == "gpu" else escape(label.capitalize(), 80)


def _link(url: str | None, label: str) -> str | None:
    target = quote(url or "", safe=":/?#[]@!$&'()*+,;=%", errors="replace").replace("&", "&amp;")
    return f"<{target}|{label}>" if target.startswith(("http://", "https://")) and len(target) <= _LINK else None


def _sections(lines: list[str]) -> list[dict[str, Any]]:
    texts: list[str] = []
    for line in lines:
        if texts and len(f"{texts[-1]}\n{line}".encode("utf-16-le")) <= 2 * _SECTION:
            texts[-1] += f"\n{line}"
        else:
            texts.append(line)
    # Without `verbatim`, Slack makes links and mentions of bare words.
    return [{"type": "section", "text": {"type": "mrkdwn", "text": text, "verbatim": True}} for text in texts]
