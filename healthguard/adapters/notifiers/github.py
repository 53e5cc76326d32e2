"""GitHub Issues. An incident's tag is a hidden first line of the issue's body.

GitHub drops the labels of an account without push access, and its search lags, so a ticket is found by listing the
open issues: one request for each hundred.
"""

import re
from collections.abc import AsyncIterator, Mapping
from itertools import count
from typing import Any, ClassVar, Literal, TypeVar
from urllib.parse import parse_qsl, urlsplit

import structlog
from msgspec import Struct
from pydantic import Field, field_validator

from healthguard.adapters.notifiers.base import Url
from healthguard.adapters.notifiers.details import cut
from healthguard.adapters.notifiers.http import ServiceReply
from healthguard.adapters.notifiers.ticket_api import TicketApi, TicketSettings, page_numbers, parse
from healthguard.adapters.notifiers.ticket_text import TicketText, break_markup, fit, paragraphs
from healthguard.adapters.notifiers.tickets import Clock, Sleep, Ticket, TicketSystem

log = structlog.get_logger()

T = TypeVar("T")

_TITLE = 256
_BODY = 65536
_WRITE_GAP = 1.0
_FIRST_PAUSE = 60.0
_NEXT = re.compile(r'<([^>]*)>\s*;\s*rel="next"')


class GitHubSettings(TicketSettings):
    DESTINATION = ("url", "repository")

    type: Literal["github"]
    url: Url = Field(default="https://api.github.com", repr=False)
    """For GitHub Enterprise Server, `https://HOST/api/v3`."""
    repository: str
    """`owner/name`."""
    labels: list[str] = ["healthguard"]
    assignees: list[str] = []

    @field_validator("repository")
    @classmethod
    def _owner_and_name(cls, repository: str) -> str:
        if not re.fullmatch(r"[\w-]+/(?!\.+$)[\w.-]+", repository, re.ASCII):
            raise ValueError("write the repository as owner/name")
        return repository

    def system(self, clock: Clock, sleep: Sleep) -> TicketSystem:
        return GitHub(self, clock, sleep)


class _Comment(Struct):
    body: str | None = None


class _Issue(Struct):
    number: int
    state: str
    body: str | None = None
    labels: list[Any] = []
    pull_request: Any = None

    def ticket(self) -> Ticket:
        return Ticket(str(self.number), f"#{self.number}")


class GitHub(TicketApi):
    HEADERS: ClassVar[dict[str, str]] = {"Accept": "application/vnd.github+json", "X-GitHub-Api-Version": "2022-11-28"}

    def __init__(self, settings: GitHubSettings, clock: Clock, sleep: Sleep) -> None:
        super().__init__(settings, f"{settings.url}/repos/{settings.repository}/issues", None, clock)
        self._settings, self._sleep = settings, sleep
        self._last_write = 0.0
        self._rate_limit_count = 0

    def error_text(self, failure: Any) -> str:
        details = [
            one if isinstance(one, str) else one.get("message") or f"{one.get('field')}: {one.get('code')}"
            for one in failure.get("errors", [])
        ]
        return "; ".join([failure["message"], *details])

    def pause(self, reply: ServiceReply) -> float | None:
        if reply.retry_after is not None or reply.status not in (403, 429):
            return reply.retry_after
        reset = reply.headers.get("x-ratelimit-reset", "")
        if reply.headers.get("x-ratelimit-remaining") == "0" and reset.isdecimal():
            return max(float(reset) - self._clock(), 0.0) + 1
        if reply.status == 403 and not re.search("rate limit|abuse", reply.excerpt, re.IGNORECASE):
            return None
        self._rate_limit_count += 1
        return _FIRST_PAUSE * 2.0 ** min(self._rate_limit_count - 1, 4)

    async def write(self, method: str, path: str, body: Any, query: Mapping[str, object] | None = None) -> ServiceReply:
        if (wait := self._last_write + _WRITE_GAP - self._clock()) > 0:
            await self._sleep(min(wait, _WRITE_GAP))
        try:
            reply = await super().write(method, path, body, query)
        finally:
            self._last_write = self._clock()
        self._rate_limit_count = 0
        return reply

    async def _list(self, path: str, shape: type[list[T]], query: dict[str, object]) -> AsyncIterator[T]:
        query = query | {"per_page": 100}
        for _ in page_numbers():
            reply = await self.fetch(path, query)
            for entry in parse(reply, shape):
                yield entry
            if not (link := _NEXT.search(reply.headers.get("link", ""))):
                return
            # Only its query is used, so that the token goes to no other address than the configured one.
            query = dict(parse_qsl(urlsplit(link[1]).query))

    async def find(self, tag: str) -> Ticket | None:
        async for issue in self._list("", list[_Issue], {"state": "open"}):
            if issue.pull_request is None and (issue.body or "").startswith(_marker(tag)):
                return issue.ticket()
        return None

    async def is_open(self, ticket: Ticket) -> bool | None:
        # These statuses mean that the issue was transferred, hidden or deleted.
        reply = await self.fetch(f"/{ticket.id}", allow=(301, 404, 410))
        return parse(reply, _Issue).state == "open" if reply.status < 300 else None

    async def mentions(self, ticket: Ticket, mark: str) -> bool:
        if mark in ((await self.read(f"/{ticket.id}", _Issue)).body or ""):
            return True
        return any([mark in (one.body or "") async for one in self._list(f"/{ticket.id}/comments", list[_Comment], {})])

    async def create(self, tag: str, content: TicketText) -> Ticket:
        settings = self._settings
        title = break_markup(content.title.replace("`", "'"), r"[@#]|gh-(?=\d)")
        body = fit(content, lambda shown: f"{_marker(tag)}\n\n{_markdown(shown)}", _BODY)
        wanted = {"title": cut(title, _TITLE), "body": body, "labels": settings.labels, "assignees": settings.assignees}
        issue = parse(await self.write("POST", "", wanted), _Issue)
        if settings.labels and not issue.labels:
            log.warning("GitHub dropped the labels: the account lacks push access", ticket=issue.ticket().name)
        return issue.ticket()

    async def comment(self, ticket: Ticket, content: TicketText) -> None:
        await self.write("POST", f"/{ticket.id}/comments", {"body": fit(content, _markdown, _BODY)})

    async def close(self, ticket: Ticket) -> None:
        await self.write("PATCH", f"/{ticket.id}", {"state": "closed", "state_reason": "completed"})


def _marker(tag: str) -> str:
    return f"<!-- {tag} -->"


def _markdown(content: TicketText) -> str:
    lists = ["\n".join(f"- **{label}:** {_code(value)}" for label, value in one.items()) for one in content.sections]
    link = content.link and f"[Open in healthguard]({content.link})"
    return paragraphs(content.heading, "\n\n---\n\n".join(lists), link, content.footer)


def _code(text: str) -> str:
    """A code span, in which nothing is a mention, a link or markup. Only as many backticks can end it."""
    runs = {len(run) for run in re.findall("`+", text)}
    quote = "`" * next(length for length in count(1) if length not in runs)
    return f"{quote} {text} {quote}"
