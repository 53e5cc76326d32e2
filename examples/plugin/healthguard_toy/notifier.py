"""A notifier that appends each message to a file, as one line of JSON."""

import asyncio
from pathlib import Path

import msgspec

from healthguard.api import Message, Notifier, NotifierSettings, RelativePath, Retry


class Logbook(Notifier):
    def __init__(self, file: Path) -> None:
        self._file = file

    async def send(self, message: Message) -> None:
        try:
            await asyncio.to_thread(self._append, msgspec.json.encode(message) + b"\n")
        except OSError as error:
            raise Retry(f"cannot write to the logbook: {error.strerror}") from None

    def _append(self, line: bytes) -> None:
        with self._file.open("ab") as stream:
            stream.write(line)


class LogbookSettings(NotifierSettings):
    """The entry `{type: logbook, severity: [page], file: pages.jsonl}` under `notify`."""

    DESTINATION = ("file",)

    file: RelativePath

    def build(self) -> Notifier:
        return Logbook(self.file)
