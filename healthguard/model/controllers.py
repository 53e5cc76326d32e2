"""What the clients of several controllers must agree on."""

from collections.abc import Iterable

STANDBY_HEADER = "Healthguard-Standby"
"""From a standby: the request may safely be sent to another controller."""


def controller_urls(given: str | Iterable[str]) -> list[str]:
    """In order, each once. Any entry may hold several, separated by commas."""
    entries = [given] if isinstance(given, str) else given
    return list(dict.fromkeys(filter(None, (url.strip() for entry in entries for url in entry.split(",")))))
