"""Reading the small files that people write, with a plain error when that fails."""

from pathlib import Path

from healthguard.model.errors import InputError, Problem
from healthguard.model.text import decode

MAX_BYTES = 4 * 2**20


def read_bytes(path: Path, limit: int = MAX_BYTES) -> bytes:
    """Raises InputError. It reads no more than the limit, even from a file that has no end."""
    try:
        with path.open("rb") as stream:
            data = stream.read(limit + 1)
    except (FileNotFoundError, NotADirectoryError):
        text = "there is no such file"
    except IsADirectoryError:
        text = "this is a folder, not a file"
    except OSError as error:
        text = f"cannot read the file: {(error.strerror or str(error)).lower()}"
    except ValueError:
        text = "this is not a valid path"
    else:
        if len(data) <= limit:
            return data
        text = f"the file is too large: the limit is {limit:,} bytes"
    raise InputError(Problem(str(path), None, text))


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """The file's text with `\\n` line ends, whatever its BOM and line ends were. Raises InputError."""
    return decode(read_bytes(path, limit))
