"""What a site says of its teams."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from healthguard.model.routes import Route

NO_TEAM = ""
OTHER = "other"
"""Stands for the teams beyond a bound."""


@dataclass(frozen=True)
class UsageOptions:
    owned: Mapping[str, float] = field(default_factory=dict)
    peak_tflops: Mapping[str, float] = field(default_factory=dict)
    quota_for: float = 600.0
    channels: Mapping[str, Route] = field(default_factory=dict)
    """The capacity routes."""
