"""Finds the messages of `healthguard.message_table` in a kernel log, and joins the lines of one fault."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from msgspec import Struct

from healthguard.message_table import BETWEEN_LINES, GPU, Line, lines_with
from healthguard.model.events import KernelMessage
from healthguard.model.patterns import PCI, Pattern, fill
from healthguard.model.report import Event
from healthguard.vendors.base import MAX_TEXT

MAX_TOPICS = 256


class LineIndex:
    """The table's patterns by the first character of the messages that they can match. It never changes."""

    def __init__(self, lines: Sequence[Line]) -> None:
        entries = [(line, pattern, pattern.keyword) for line in lines for pattern in line.patterns]
        self._entries: dict[str, list[tuple[Line, Pattern, str]]] = {}
        self._keywords: dict[str, tuple[str, ...]] = {}
        for first in {"", *(pattern.start[:1] for _, pattern, _ in entries)}:
            self._entries[first] = [entry for entry in entries if entry[1].start[:1] in ("", first)]
            self._keywords[first] = _needed(self._entries[first])
        self.keywords = _needed(entries)
        """A message without any of these words changes nothing."""

    def may_match(self, message: str) -> bool:
        for keyword in self._keywords.get(message[:1]) or self._keywords[""]:  # noqa: SIM110 - any() is slower
            if keyword in message:
                return True
        return False

    def matches(self, text: str) -> Iterator[tuple[Line, dict[str, str]]]:
        text = " ".join(text.split())
        for line, pattern, keyword in self._entries.get(text[:1]) or self._entries[""]:
            if keyword in text and (values := pattern.match(text)) is not None:
                yield line, values


def _needed(entries: Sequence[tuple[Line, Pattern, str]]) -> tuple[str, ...]:
    """A line that neither reports nor has a topic only keeps later lines from matching, so it needs no keyword."""
    words = {keyword for line, _, keyword in entries if line.reports or line.topic}
    return tuple(sorted(word for word in words if not any(other != word and other in word for other in words)))


@lru_cache(maxsize=4)
def index_with(site: tuple[KernelMessage, ...]) -> LineIndex:
    return LineIndex(lines_with(site))


class _State(Struct):
    name: str
    position: int
    """The number of the kernel message that set it."""
    texts: list[str]
    """The lines that no event has yet reported."""
    values: dict[str, str]
    waiting: Event | None


class MessageMatcher:
    """Owns the state of each topic, for one boot of one machine."""

    def __init__(self) -> None:
        self.index = index_with(())
        """Another thread may replace it."""
        self._states: dict[str, _State] = {}

    def match(self, text: str, position: int, event_id: str | int | None) -> Event | None:
        """`position` counts all kernel messages, also those that are not given here."""
        for line, values in self.index.matches(text):
            topic = fill(line.topic or "", values)
            state = self._states.get(topic) if line.after else None
            if line.after and not (state and _is_after(line, state, position)):
                continue
            texts = [*state.texts[:1], *state.texts[1:][-1:], text] if state else [text]
            values = state.values | values if state else values
            event = None
            if line.reports:
                # Other code takes an event's address for that of a GPU.
                pci = values.get(PCI) if line.reports.startswith(f"{GPU}.") else None
                event = Event(line.reports, event_id, pci=pci, text=BETWEEN_LINES.join(texts)[-MAX_TEXT:])
            waiting, event = (event, None) if line.waits else (None, event)
            self._states.pop(topic, None)
            if line.sets and len(self._states) < MAX_TOPICS:
                self._states[topic] = _State(line.sets, position, [] if event else texts, values, waiting)
            return event
        return None

    def waiting(self) -> list[Event]:
        """The faults whose outcome the log has not shown."""
        return [state.waiting for state in self._states.values() if state.waiting]

    def stop_waiting(self, event: Event) -> None:
        for state in self._states.values():
            if state.waiting is event:
                state.waiting = None

    def forget(self) -> None:
        self._states.clear()


def _is_after(line: Line, state: _State, position: int) -> bool:
    return state.name in line.after and (line.within is None or position - state.position <= line.within)
