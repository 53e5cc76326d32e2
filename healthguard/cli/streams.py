"""Keeps a closed or unread standard stream from changing the exit code, which for `check` is the verdict."""

import io
import os
import sys
from typing import Any

from healthguard.model.errors import UserError


class _Output(io.FileIO):
    """After a write has failed, the rest is dropped. It is no error if the reader has exited, as `head` does."""

    failed = False

    def write(self, data: Any) -> int:
        try:
            if not self.failed:
                return super().write(data)
        except OSError as error:
            self.failed = True
            if not isinstance(error, BrokenPipeError):
                raise UserError(f"cannot write the output: {(error.strerror or str(error)).lower()}") from None
        return len(data)


def prepare() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    raw = _Output(sys.stdout.fileno(), "w", closefd=False)
    # JSON is UTF-8 whatever the locale.
    sys.stdout = io.TextIOWrapper(io.BufferedWriter(raw), "utf-8", "backslashreplace", line_buffering=True)
