"""Tells the capacity routes, and nobody else, of a team that holds all it owns and waits for more.

This is no finding: it has no node, joins no incident and changes no state.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from msgspec import Struct

from healthguard.core.accounting.options import UsageOptions
from healthguard.model.findings import Severity
from healthguard.model.messages import Delivery, Message
from healthguard.model.selector import Facts
from healthguard.model.text import one_line, plural

RESOLVE_AFTER = 300.0
SLACK = 1e-6
"""Shares of GPUs do not add up exactly."""


class Shortage(Struct):
    team: str
    key: str
    told: list[str] = []


class Capacity:
    def __init__(self, options: UsageOptions, cluster: str, link: str | None) -> None:
        self._options, self._cluster, self._link = options, cluster, link
        self.open: dict[str, Shortage] = {}
        """By the key of its record."""
        self.unsaved: set[str] = set()
        self._changed: dict[str, float] = {}
        """Since when what is seen of each team has differed from what was said."""
        self._fired: set[tuple[str, str]] = set()
        """Not stored: saying it again after a restart keeps an Alertmanager's alert alive."""

    def review(self, allocated: Mapping[str, float], pending: Mapping[str, int], now: float) -> list[Delivery]:
        owned, deliveries = self._options.owned, []
        for team in sorted({*owned, *(one.team for one in self.open.values())}):
            digest = hashlib.sha256(team.encode()).hexdigest()[:12]
            name, held, asked = f"quota-{digest}", allocated.get(team, 0.0), pending.get(team, 0)
            short = team in owned and asked > 0 and held >= owned[team] - SLACK
            if short == (name in self.open):
                self._changed.pop(team, None)
            elif now - self._changed.setdefault(team, now) >= (self._options.quota_for if short else RESOLVE_AFTER):
                del self._changed[team]
                self.unsaved.add(name)
                if short:
                    self.open[name] = Shortage(team, f"{self._cluster}-quota-{digest}-{int(now)}")
                else:
                    deliveries += self._resolve(self.open.pop(name), now)
            if short and name in self.open:
                words = (
                    f"is at its quota: it holds {round(held, 2):g} of the {owned[team]:g} GPUs that it owns, "
                    f"and waits for {plural(asked, 'GPU')}"
                )
                deliveries += self._fire(name, words, now)
        return deliveries

    def _fire(self, name: str, words: str, now: float) -> list[Delivery]:
        shortage, deliveries = self.open[name], []
        facts = Facts("", teams=(shortage.team,))
        for channel, route in self._options.channels.items():
            if (name, channel) in self._fired and channel in shortage.told:
                continue
            if route.is_open(now) and replace(route, rules=()).covers("", facts):
                self._fired.add((name, channel))
                shortage.told = sorted({*shortage.told, channel})
                self.unsaved.add(name)
                deliveries.append(Delivery(channel, self._message(shortage, "firing", words, now)))
        return deliveries

    def _resolve(self, shortage: Shortage, now: float) -> list[Delivery]:
        message = self._message(shortage, "resolved", "is no longer held back by its quota", now)
        return [Delivery(channel, message) for channel in shortage.told if channel in self._options.channels]

    def _message(self, shortage: Shortage, status: Literal["firing", "resolved"], words: str, now: float) -> Message:
        return Message(
            key=shortage.key,
            cluster=self._cluster,
            status=status,
            severity=Severity.TICKET,
            summary=one_line(f"{self._cluster}: team {shortage.team} {words}"),
            nodes=[],
            findings=[],
            link=self._link and f"{self._link}#/usage",
            time=now,
        )
