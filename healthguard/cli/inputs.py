"""What commands read: policies and saved files."""

import gzip
import io
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

from healthguard.config.policies import load_policy
from healthguard.model.errors import InputError, Problem
from healthguard.model.text import decode
from healthguard.policy.rules import Policy

if TYPE_CHECKING:
    from healthguard.config.settings import Config

MAX_SAVED = 512 * 2**20


def chosen_policy(entries: list[str] | None, config_path: Path | None) -> tuple[Policy, "Config | None"]:
    """`--policy` goes before the configuration's policies."""
    if config_path is None:
        return load_policy(entries or []), None
    from healthguard.config.settings import load_config

    config = load_config(config_path)
    return (load_policy(entries, registry=config.registry) if entries else config.policy()), config


def extra_metrics(config: "Config | None") -> Mapping[str, str]:
    return config.metrics if config else {}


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


def read_saved(name: str) -> str:
    with opened(name) as stream:
        data = bytearray()
        while chunk := stream.read(2**20):
            data += chunk
            if len(data) > MAX_SAVED:
                raise InputError(Problem(shown_name(name), None, f"it is larger than {MAX_SAVED // 2**20} MiB"))
    return decode(bytes(data))
