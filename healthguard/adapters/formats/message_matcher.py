"""Finds the messages of `healthguard.message_table` in a kernel log, and joins the lines of one fault."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from msgspec import Struct

from healthguard.message_table import BETWEEN_LINES, HOST, Line, lines_with
from healthguard.model.events import KernelMessage
from healthguard.model.patterns import PCI, Pattern, fill
from healthguard.model.report import Event
from healthguard.vendors.base import MAX_TEXT

MAX_TOPICS = 1024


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
                if not line.device:
                    yield line, values
                elif found := line.device.fullmatch(values["device"]):
                    yield line, values | found.groupdict()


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
    patience: float
    """For how many seconds a live log may lack the line that says how the waiting fault ended."""
    deadline: float | None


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
            before = self._states.get(topic)
            if line.after and not _is_after(line, self._states.get(fill(line.of or topic, values)), position):
                continue
            if line.unless and any(name.startswith(tuple(line.unless)) for name in self._states):
                continue
            joined = before if line.after and not line.of else None
            texts = [*joined.texts[:1], *joined.texts[1:][-1:], text] if joined else [text]
            values = joined.values | values if joined else values
            event = None
            if line.reports:
                # Other code takes an event's address for that of a GPU.
                pci = None if line.reports.startswith(f"{HOST}.") else values.get(PCI)
                event = Event(line.reports, event_id, pci=pci, text=BETWEEN_LINES.join(texts)[-MAX_TEXT:])
            self._states.pop(topic, None)
            if ends := tuple(line.ends):
                self._states = {name: state for name, state in self._states.items() if not name.startswith(ends)}
            is_repeat = before is not None and before.name == line.sets
            if line.sets and len(self._states) < MAX_TOPICS:
                waiting, event = (None, event) if line.waits is None else (event, None)
                # A fault that keeps logging must not put off its own deadline.
                deadline = before.deadline if before and waiting and is_repeat else None
                kept = [] if event else texts
                self._states[topic] = _State(line.sets, position, kept, values, waiting, line.waits or 0, deadline)
            return event or (before.waiting if before and line.begins and not is_repeat else None)
        return None

    def waiting(self) -> list[Event]:
        """The faults whose outcome the log has not shown."""
        return [state.waiting for state in self._states.values() if state.waiting]

    def overdue(self, now: float, at_once: bool) -> list[Event]:
        """The faults that have waited long enough. Each is returned once, and its time starts at the first call."""
        due = []
        for state in self._states.values():
            if state.waiting:
                if state.deadline is None:
                    state.deadline = now + state.patience
                if at_once or state.deadline <= now:
                    due.append(state.waiting)
                    state.waiting = state.deadline = None
        return due

    def next_deadline(self) -> float | None:
        return min((state.deadline for state in self._states.values() if state.deadline is not None), default=None)

    def forget(self) -> None:
        self._states.clear()


def _is_after(line: Line, state: _State | None, position: int) -> bool:
    if state is None:
        return "" in line.after
    return state.name in line.after and (line.within is None or position - state.position <= line.within)
