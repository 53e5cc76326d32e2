"""What the configuration says about teams."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from healthguard.config.settings import Config
from healthguard.model.routes import Route

NO_TEAM = ""
OTHER = "other"
"""Stands for the remaining teams, where only a limited number can be named."""


@dataclass(frozen=True)
class UsageOptions:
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
