"""Jira Cloud (REST v3) and Jira Data Center (REST v2). An incident's tag is a label.

The search uses an index that lags, so each issue that it finds is read again directly. The search treats a bad
credential as an anonymous user and returns an empty list, so the credential is checked after an empty result.
"""

import re
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Struct
from pydantic import BeforeValidator, Field, field_validator, model_validator

from healthguard.adapters.notifiers.base import Refused
from healthguard.adapters.notifiers.details import cut
from healthguard.adapters.notifiers.ticket_api import TicketApi, TicketSettings, page_numbers, parse, without_fields
from healthguard.adapters.notifiers.ticket_text import TicketText, break_markup, fit, paragraphs
from healthguard.adapters.notifiers.tickets import Clock, Sleep, Ticket, TicketSystem
from healthguard.model.text import one_line

_SUMMARY = 255
_TEXT = 32767
_CLOUD_LAG = 300.0
_CLOSES_UNFIXED = re.compile(r"won.?t|cancel|reject|declin|duplicate", re.IGNORECASE)
"""Transitions such as "Won't do". One is chosen only if no other leads to a done status."""

NameOrId = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]
ExtraFields = Annotated[dict[str, Any], without_fields("project", "issuetype", "summary", "description", "labels")]


class JiraSettings(TicketSettings):
    DESTINATION = ("url", "project")

    type: Literal["jira"]
    edition: Literal["cloud", "data_center"] = "cloud"
    user: str | None = None
    """On Cloud, the email address that the token belongs to."""
    project: str
    """The project's key."""
    issue_type: NameOrId = "Task"
    """A name, or a numeric id."""
    labels: list[str] = ["healthguard"]
    fields: ExtraFields = Field(default={}, repr=False)
    """More fields for a new issue, as the REST API takes them."""
    close_transition: NameOrId | None = None
    """A name or an id. By default, one that leads to a done status."""
    close_fields: dict[str, Any] = Field(default={}, repr=False)
    """Fields that the transition requires, such as `resolution`."""

    @field_validator("project")
    @classmethod
    def _key(cls, project: str) -> str:
        if not re.fullmatch(r"[A-Z][A-Z0-9_]*", project):
            raise ValueError("write the project's key, in capitals, such as OPS")
        return project

    @field_validator("labels")
    @classmethod
    def _words(cls, labels: list[str]) -> list[str]:
        if not all(re.fullmatch(r"\S{1,255}", label) for label in labels):
            raise ValueError("a Jira label is one word, with no spaces")
        return labels

    @model_validator(mode="after")
    def _user_on_cloud(self) -> Self:
        if self.edition == "cloud" and not self.user:
            raise ValueError("Jira Cloud needs `user`, the token's email address; or write `edition: data_center`")
        if self.edition == "data_center" and self.user:
            raise ValueError("Jira Data Center takes a personal access token, and no `user`")
        return self

    def default_search_lag(self) -> float:
        return _CLOUD_LAG if self.edition == "cloud" else super().default_search_lag()

    def system(self, clock: Clock, sleep: Sleep) -> TicketSystem:
        return Jira(self, clock)


class _Category(Struct):
    key: str


class _Status(Struct, rename="camel"):
    status_category: _Category
    name: str = ""


class _Fields(Struct):
    status: _Status
    description: Any = None


class _Issue(Struct):
    fields: _Fields


class _Reference(Struct):
    id: Annotated[str, msgspec.Meta(pattern=r"^[0-9]+\Z")]
    key: str

    def ticket(self) -> Ticket:
        return Ticket(self.id, one_line(self.key, 100))


class _Page(Struct, rename="camel"):
    issues: list[_Reference]
    next_page_token: str | None = None
    total: int = 0


class _Transition(Struct):
    id: str
    name: str
    to: _Status


class _Transitions(Struct):
    transitions: list[_Transition]


class Jira(TicketApi):
    def __init__(self, settings: JiraSettings, clock: Clock) -> None:
        self._settings, self._cloud = settings, settings.edition == "cloud"
        site = re.sub(r"/rest/api/\d$", "", settings.url)
        super().__init__(settings, f"{site}/rest/api/{3 if self._cloud else 2}", settings.user, clock)

    def error_text(self, failure: Any) -> str:
        fields = [f"{name}: {words}" for name, words in failure.get("errors", {}).items()]
        return "; ".join([*failure.get("errorMessages", []), *fields])

    async def find(self, tag: str) -> Ticket | None:
        async for ticket in self._search(tag):
            if await self.is_open(ticket):
                return ticket
        await self.read("/myself", dict)
        return None

    async def _search(self, tag: str) -> AsyncIterator[Ticket]:
        jql = f'project = "{self._settings.project}" AND labels = "{tag}" AND statusCategory != Done ORDER BY created'
        query: dict[str, Any] = {"jql": jql, "fields": ["key", "status"], "maxResults": 50}
        for _ in page_numbers():
            page = await self.read("/search/jql" if self._cloud else "/search", _Page, body=query)
            for issue in page.issues:
                yield issue.ticket()
            if self._cloud:
                query["nextPageToken"] = page.next_page_token
                more = bool(page.next_page_token)
            else:
                query["startAt"] = query.get("startAt", 0) + len(page.issues)
                more = bool(page.issues) and query["startAt"] < page.total
            if not more:
                return

    async def is_open(self, ticket: Ticket) -> bool | None:
        reply = await self.fetch(f"/issue/{ticket.id}", {"fields": "status"}, allow=(404,))
        return None if reply.status == 404 else parse(reply, _Issue).fields.status.status_category.key != "done"

    async def mentions(self, ticket: Ticket, mark: str) -> bool:
        comments = await self.fetch(f"/issue/{ticket.id}/comment", {"orderBy": "-created", "maxResults": 50})
        if mark.encode() in comments.body:
            return True
        issue = await self.read(f"/issue/{ticket.id}", _Issue, {"fields": "status,description"})
        return mark in str(issue.fields.description)

    async def create(self, tag: str, content: TicketText) -> Ticket:
        settings = self._settings
        fields = settings.fields | {
            "project": {"key": settings.project},
            "issuetype": {"id" if settings.issue_type.isdigit() else "name": settings.issue_type},
            "summary": cut(content.title, _SUMMARY),
            "description": self._text(content),
            "labels": [*settings.labels, tag],
        }
        return parse(await self.write("POST", "/issue", {"fields": fields}), _Reference).ticket()

    async def comment(self, ticket: Ticket, content: TicketText) -> None:
        await self.write("POST", f"/issue/{ticket.id}/comment", {"body": self._text(content)})

    async def close(self, ticket: Ticket) -> None:
        path, wanted = f"/issue/{ticket.id}/transitions", self._settings.close_transition
        offered = (await self.read(path, _Transitions)).transitions
        if wanted:
            fitting = [one for one in offered if wanted.casefold() in (one.id, one.name.casefold())]
        else:
            fitting = [one for one in offered if one.to.status_category.key == "done"]
        if not fitting:
            await self.read("/myself", dict)
            names = one_line(", ".join(one.name for one in offered), 200) or "none, so the account may lack permission"
            lacking = f"is named '{wanted}'" if wanted else "leads to a done status"
            raise Refused(f"no transition {lacking}; Jira offers {names}")
        chosen = min(fitting, key=lambda one: bool(_CLOSES_UNFIXED.search(f"{one.name} {one.to.name}")))
        fields = {"fields": self._settings.close_fields} if self._settings.close_fields else {}
        await self.write("POST", path, {"transition": {"id": chosen.id}} | fields)

    def _text(self, content: TicketText) -> Any:
        return msgspec.Raw(fit(content, _adf, _TEXT)) if self._cloud else fit(content, _wiki, _TEXT)


def _adf(content: TicketText) -> str:
    """Atlassian Document Format, as JSON. Nothing in a text node is markup."""

    def text(words: str, *marks: dict[str, Any]) -> dict[str, Any]:
        return {"type": "text", "text": words} | ({"marks": marks} if marks else {})

    parts = [[text(content.heading)]]
    for section in content.sections:
        lines = [
            ({"type": "hardBreak"}, text(f"{label}: ", {"type": "strong"}), text(value))
            for label, value in section.items()
        ]
        parts.append([node for line in lines for node in line][1:])
    if content.link:
        parts.append([text(content.link, {"type": "link", "attrs": {"href": content.link}})])
    blocks = [{"type": "paragraph", "content": nodes} for nodes in [*parts, [text(content.footer)]]]
    return msgspec.json.encode({"type": "doc", "version": 1, "content": blocks}).decode()


def _wiki(content: TicketText) -> str:
    """Wiki markup. Only a macro's name can end a noformat block, and it has no escape, so such names are broken."""
    block = "{noformat}\n" + break_markup(content.plain(), r"\{(?=\s*(noformat|code))") + "\n{noformat}"
    return paragraphs(content.heading, block, content.link and f"[{content.link}]", content.footer)
