"""Working hours, as a configuration file spells them."""

import re
from typing import Annotated, Any, Self
from zoneinfo import ZoneInfo, available_timezones

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, model_validator

from healthguard.model.errors import did_you_mean
from healthguard.model.routes import DAY_MINUTES, Hours
from healthguard.yamlconf.fields import OneOrMany, Section

_NAMES = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]
_DAYS = {spelling: number for number, name in enumerate(_NAMES) for spelling in (name[:3], name)}


def _span(text: str) -> list[int]:
    """The days of `sat`, `mon-fri` or `fri-mon`."""
    ends = [word.strip().lower() for word in text.split("-", 1)]
    for word in ends:
        if word not in _DAYS:
            hint = did_you_mean(word, _DAYS) or "; write mon-fri or [sat, sun]"
            raise ValueError(f"'{word}' is not a day{hint}")
    first, last = _DAYS[ends[0]], _DAYS[ends[-1]]
    return [(first + step) % 7 for step in range((last - first) % 7 + 1)]


def _days(text: str) -> str:
    _span(text)
    return text


def _minutes(value: Any) -> int:
    found = re.fullmatch(r"(\d{1,2}):([0-5]\d)", str(value), re.ASCII)
    if not found or (minutes := int(found[1]) * 60 + int(found[2])) > DAY_MINUTES:
        raise ValueError(f"'{value}' is not a time of day; write 00:00 to 24:00, such as 17:30")
    return minutes


def _zone(name: str) -> str:
    known = available_timezones() - {"localtime"}
    if name in known:
        return name
    city = name.rpartition("/")[2].lower().replace(" ", "_")
    same = min((zone for zone in known if zone.rpartition("/")[2].lower() == city), key=len, default=None)
    hint = did_you_mean(same, [same]) if same else did_you_mean(name, sorted(known))
    raise ValueError(f"'{name}' is not an IANA time zone{hint or ', such as Europe/Berlin'}")


TimeOfDay = Annotated[int, BeforeValidator(_minutes), WithJsonSchema({"type": "string", "pattern": r"^\d\d?:\d\d$"})]


class HoursSection(Section):
    time_zone: Annotated[str, AfterValidator(_zone)]
    """An IANA name, such as Europe/Berlin."""
    days: OneOrMany[Annotated[str, AfterValidator(_days)]] = ("mon-sun",)
    """The days on which the hours start."""
    start: TimeOfDay = Field(default=0, alias="from")
    end: TimeOfDay = Field(default=DAY_MINUTES, alias="to")
    """If it is before `from`, it is on the next day."""
    outside: bool = False
    """All the time except these hours."""

    @model_validator(mode="after")
    def _has_some_time(self) -> Self:
        if self.start == DAY_MINUTES:
            raise ValueError("hours cannot start at 24:00; write 00:00, and the next day")
        if self.start == self.end:
            raise ValueError("'from' and 'to' are the same; for whole days, leave both out")
        if self.outside and len(self.compile().days) == 7 and self.end - self.start == DAY_MINUTES:
            raise ValueError("no time is outside these hours; give 'days', or 'from' and 'to'")
        return self

    def compile(self) -> Hours:
        days = frozenset(day for text in self.days for day in _span(text))
        return Hours(ZoneInfo(self.time_zone), days, self.start, self.end, self.outside)
