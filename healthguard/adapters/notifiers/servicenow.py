"""ServiceNow's Table API, on the incident table. An incident's tag is the `correlation_id`, and updates are work notes.

ServiceNow ignores a query clause that it does not understand, and a field that the account may not write. So each row
that it returns is checked, and so is the outcome of a close.
"""

import re
from typing import Annotated, Any, Literal, Self

import msgspec
import structlog
from msgspec import Struct
from pydantic import Field, model_validator

from healthguard.adapters.notifiers.base import Refused, Retry
from healthguard.adapters.notifiers.details import cut
from healthguard.adapters.notifiers.ticket_api import TicketApi, TicketSettings, page_numbers, parse, without_fields
from healthguard.adapters.notifiers.ticket_text import TicketText, break_markup, fit, paragraphs
from healthguard.adapters.notifiers.tickets import Clock, Sleep, Ticket, TicketSystem
from healthguard.model.text import one_line
from healthguard.yamlconf.fields import RelativePath

log = structlog.get_logger()

_TITLE = 160
_TEXT = 4000
_PAGE = 100
_ENDED_STATES = ("6", "7", "8")  # Resolved, Closed and Canceled.
_ROW = {"sysparm_fields": "sys_id,number,state,correlation_id"}
_MARKUP = r"\[(?=\s*/?\s*code)|@(?=\[)|\$(?=\{)|javascript(?=:)"
"""HTML in a journal, a mention, a variable in a notification, and a value that is run as a script."""

ExtraFields = Annotated[dict[str, Any], without_fields("short_description", "description", "correlation_id")]


class ServiceNowSettings(TicketSettings):
    DESTINATION = ("url",)
    SECRET = ("password", "token")

    type: Literal["servicenow"]
    user: str | None = None
    password_file: RelativePath | None = None
    """A file with the user's password."""
    password_env: str | None = None
    """Or the name of an environment variable that holds it."""
    fields: ExtraFields = Field(default={}, repr=False)
    """More fields for a new incident, such as `assignment_group`."""
    close_state: int = 6
    close_code: str = "Solution provided"
    close_fields: ExtraFields = Field(default={}, repr=False)
    """More fields that resolving requires."""

    @model_validator(mode="after")
    def _user_with_password(self) -> Self:
        if bool(self.user) != bool(self.password_file or self.password_env):
            raise ValueError("give `user` with a password, and no `user` with an OAuth token")
        return self

    def system(self, clock: Clock, sleep: Sleep) -> TicketSystem:
        return ServiceNow(self, clock)


class _Row(Struct):
    sys_id: Annotated[str, msgspec.Meta(pattern=r"^\w+\Z")]
    number: str = ""
    state: str = ""
    correlation_id: str | None = None

    def ticket(self) -> Ticket:
        return Ticket(self.sys_id, one_line(self.number, 100) or self.sys_id)


class _One(Struct):
    result: _Row


class _Many(Struct):
    result: list[_Row]


class ServiceNow(TicketApi):
    def __init__(self, settings: ServiceNowSettings, clock: Clock) -> None:
        instance = re.sub(r"/api/now/table/incident$", "", settings.url)
        super().__init__(settings, f"{instance}/api/now/table/incident", settings.user, clock)
        self._settings = settings
        self._ended_states = sorted({*_ENDED_STATES, str(settings.close_state)})

    def error_text(self, failure: Any) -> str:
        return ": ".join(filter(None, [failure["error"]["message"], failure["error"].get("detail")]))

    async def find(self, tag: str) -> Ticket | None:
        query = f"correlation_id={tag}^stateNOT IN{','.join(self._ended_states)}^ORDERBYDESCsys_created_on"
        for page in page_numbers():
            offset = page * _PAGE
            paging = {"sysparm_query": query, "sysparm_limit": _PAGE, "sysparm_offset": offset}
            reply = await self.fetch("", _ROW | paging)
            rows = parse(reply, _Many).result
            for row in rows:
                if row.correlation_id is None:
                    raise Retry("the account cannot read `correlation_id`, so it cannot tell which incidents are ours")
                if row.correlation_id == tag and row.state not in self._ended_states:
                    return row.ticket()
            # Access control removes rows after the limit is applied, so a short page need not be the last.
            total = reply.headers.get("x-total-count", "")
            if offset + _PAGE >= int(total) if total.isdecimal() else not rows:
                break
        return None

    async def is_open(self, ticket: Ticket) -> bool | None:
        reply = await self.fetch(f"/{ticket.id}", _ROW, allow=(404,))
        return None if reply.status == 404 else parse(reply, _One).result.state not in self._ended_states

    async def mentions(self, ticket: Ticket, mark: str) -> bool:
        # `work_notes` is a journal field, which has only a display value.
        query = {"sysparm_fields": "description,work_notes", "sysparm_display_value": "true"}
        return mark.encode() in (await self.fetch(f"/{ticket.id}", query)).body

    async def create(self, tag: str, content: TicketText) -> Ticket:
        level = "2" if content.page else "3"
        fields = {"impact": level, "urgency": level} | self._settings.fields
        fields |= {
            "short_description": cut(break_markup(content.title, _MARKUP), _TITLE),
            "description": fit(content, _text, _TEXT),
            "correlation_id": tag,
        }
        row = parse(await self.write("POST", "", fields, _ROW), _One).result
        if row.correlation_id != tag:
            log.warning(
                "ServiceNow dropped correlation_id, so a lost reply can double a ticket", ticket=row.ticket().name
            )
        return row.ticket()

    async def comment(self, ticket: Ticket, content: TicketText) -> None:
        await self.write("PATCH", f"/{ticket.id}", {"work_notes": fit(content, _text, _TEXT)}, _ROW)

    async def close(self, ticket: Ticket) -> None:
        settings = self._settings
        fields = {"state": str(settings.close_state), "close_code": settings.close_code}
        fields |= {"close_notes": "Resolved by healthguard: the incident is over."} | settings.close_fields
        if parse(await self.write("PATCH", f"/{ticket.id}", fields, _ROW), _One).result.state not in self._ended_states:
            raise Refused("ServiceNow left its state as it was; check the account's roles and `close_state`")


def _text(content: TicketText) -> str:
    return paragraphs(content.heading, break_markup(content.plain(), _MARKUP), content.link, content.footer)
