"""The agent's log, and threads that survive an exception. It does not use structlog, which would add 9 MB."""

import json
import logging
import threading
import time
from collections.abc import Callable

from healthguard.model.text import one_line

log = logging.getLogger("healthguard.agent")
_PAUSE_AFTER_EXCEPTION = 1.0


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        level, text = record.levelname.lower(), one_line(record.getMessage(), 2000)
        stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(record.created))
        trace = {"exception": self.formatException(record.exc_info)} if record.exc_info else {}
        if self._as_json:
            return json.dumps({"timestamp": stamp, "level": level, "event": text, **trace})
        return "\n".join([f"{stamp} [{level}] {text}", *trace.values()])


def configure_logging(as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json))
    logging.basicConfig(level=logging.INFO, handlers=[handler])


class ErrorLog:
    """Logs a lasting error once when it starts or changes, and once when it ends."""

    def __init__(self, topic: str) -> None:
        self._topic = topic
        self._error: str | None = None

    def update(self, error: str | None) -> None:
        if error and error != self._error:
            log.warning("%s: %s", self._topic, error)
        elif self._error and not error:
            log.info("%s: working again", self._topic)
        self._error = error


class ThreadSupervisor:
    """Logs an exception instead of raising it. The same exception twice in a row is logged once."""

    def __init__(self, activity: str) -> None:
        self._activity, self._last = activity, ""

    def call(self, action: Callable[[], object]) -> bool:
        """Returns whether the action ended without an exception."""
        try:
            action()
        except Exception as error:
            if repr(error) != self._last:
                log.exception("internal error while %s", self._activity)
            self._last = repr(error)
            return False
        return True


def start_loop(activity: str, step: Callable[[], object], stopping: threading.Event) -> threading.Thread:
    """Repeats the step until `stopping` is set, in a thread that cannot delay the agent's exit."""

    def run() -> None:
        supervisor = ThreadSupervisor(activity)
        while not stopping.is_set():
            if not supervisor.call(step):
                stopping.wait(_PAUSE_AFTER_EXCEPTION)

    thread = threading.Thread(target=run, name=activity, daemon=True)
    thread.start()
    return thread
