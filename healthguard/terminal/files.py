"""Opens the files that are named on a command line."""

import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import BinaryIO, cast

from healthguard.model.errors import InputError, Problem


def shown_name(name: str) -> str:
    return "standard input" if name == "-" else name


@contextmanager
def opened(name: str) -> Iterator[io.BufferedIOBase]:
    """A file or standard input, unpacked if it is gzipped, as rotated logs are."""
    try:
        with ExitStack() as stack:
            raw = sys.stdin.buffer if name == "-" else stack.enter_context(open(name, "rb"))
            stream = raw if isinstance(raw, io.BufferedReader) else io.BufferedReader(cast(io.RawIOBase, raw))
            if stream.peek(2)[:2] == b"\x1f\x8b":
                yield gzip.GzipFile(fileobj=cast(BinaryIO, stream))
            else:
                yield stream
    except (OSError, EOFError, zlib.error) as error:
        cause = (getattr(error, "strerror", None) or str(error)).lower()
        raise InputError(Problem(shown_name(name), None, f"cannot read it: {cause}")) from None
