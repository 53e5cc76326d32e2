"""Opens a ticket about a team that holds all the GPUs that it owns and waits for more. Only capacity routes get it.

Such a ticket is not a finding. It has no node, belongs to no incident, and the core does not know about it.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import msgspec
from msgspec import Struct

from healthguard.config.settings import Config
from healthguard.model.findings import Severity
from healthguard.model.messages import Delivery, Message
from healthguard.model.routes import Route
from healthguard.model.selector import Facts
from healthguard.model.text import one_line, plural

RESOLVE_AFTER = 300.0
SLACK = 1e-6
"""Allows for rounding, because shares of GPUs do not add up exactly."""


@dataclass(frozen=True)
class UsageOptions:
    """What the configuration says about teams."""

    owned: Mapping[str, float] = field(default_factory=dict)
    peak_tflops: Mapping[str, float] = field(default_factory=dict)
    quota_for: float = 0.0
    routes: Mapping[str, Route] = field(default_factory=dict)
    """The routes of the notifiers that have `capacity: true`, by name."""

    @classmethod
    def of(cls, config: Config) -> "UsageOptions":
        file = config.file
        owned = {name: team.gpus for name, team in file.teams.items()}
        routes = {notifier.channel: notifier.route for notifier in file.notify if notifier.capacity}
        return cls(owned, file.usage.peak_tflops, file.usage.quota_for, routes)


class Shortage(Struct):
    team: str = msgspec.field(name="team")
    key: str = msgspec.field(name="key")
    told: list[str] = msgspec.field(default_factory=list, name="told")
    """The notifiers that were sent the ticket."""


class CapacityAlerts:
    """Owns the open shortages. `Accountant` calls `review` with each sample, and stores what has changed."""

    def __init__(self, options: UsageOptions, cluster: str, link: str | None) -> None:
        self._options, self._cluster, self._link = options, cluster, link
        self.open: dict[str, Shortage] = {}
        """The open shortages, by the keys of their records."""
        self._changed: dict[str, float] = {}
        """Since when each team has been short with no open shortage, or the reverse."""
        self._fired: set[tuple[str, str]] = set()
        """Who was told about which shortage. It is not stored, because Alertmanager needs a repeat after a restart."""

    def review(
        self, allocated: Mapping[str, float], pending: Mapping[str, int], now: float
    ) -> tuple[set[str], list[Delivery]]:
        """Returns the keys of the shortages that opened, changed or ended, and the messages to send."""
        owned, changed, deliveries = self._options.owned, set(), []
        for team in sorted({*owned, *(one.team for one in self.open.values())}):
            digest = hashlib.sha256(team.encode()).hexdigest()[:12]
            name, held, asked = f"quota-{digest}", allocated.get(team, 0.0), pending.get(team, 0)
            short = team in owned and asked > 0 and held >= owned[team] - SLACK
            if short == (name in self.open):
                self._changed.pop(team, None)
            elif now - self._changed.setdefault(team, now) >= (self._options.quota_for if short else RESOLVE_AFTER):
                del self._changed[team]
                changed.add(name)
                if short:
                    self.open[name] = Shortage(team, f"{self._cluster}-quota-{digest}-{int(now)}")
                else:
                    deliveries += self._resolve(self.open.pop(name), now)
            if short and name in self.open:
                text = (
                    f"is at its quota: it holds {round(held, 2):g} of the {owned[team]:g} GPUs that it owns, "
                    f"and waits for {plural(asked, 'GPU')}"
                )
                if fired := self._fire(name, text, now):
                    changed.add(name)
                    deliveries += fired
        return changed, deliveries

    def _fire(self, name: str, text: str, now: float) -> list[Delivery]:
        shortage, deliveries = self.open[name], []
        facts = Facts("", teams=(shortage.team,))
        for notifier, route in self._options.routes.items():
            if (name, notifier) in self._fired and notifier in shortage.told:
                continue
            if route.is_open(now) and replace(route, rules=()).covers("", facts):
                self._fired.add((name, notifier))
                shortage.told = sorted({*shortage.told, notifier})
                deliveries.append(Delivery(notifier, self._message(shortage, "firing", text, now)))
        return deliveries

    def _resolve(self, shortage: Shortage, now: float) -> list[Delivery]:
        message = self._message(shortage, "resolved", "is no longer held back by its quota", now)
        return [Delivery(notifier, message) for notifier in shortage.told if notifier in self._options.routes]

    def _message(self, shortage: Shortage, status: Literal["firing", "resolved"], text: str, now: float) -> Message:
        return Message(
            key=shortage.key,
            cluster=self._cluster,
            status=status,
            severity=Severity.TICKET,
            summary=one_line(f"{self._cluster}: team {shortage.team} {text}"),
            nodes=[],
            findings=[],
            link=self._link and f"{self._link}#/usage",
            time=now,
        )
