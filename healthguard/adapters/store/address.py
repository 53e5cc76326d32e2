"""Where a PostgreSQL database is. Its URL may hold a password, so only `str` of an address is ever shown."""

from dataclasses import dataclass, field
from pathlib import Path

from healthguard.adapters.store.errors import StoreError

SCHEMES = ("postgresql://", "postgres://")
_LONGEST_FILE = 65536
_EXAMPLE = "write it like postgresql://user@host:5432/database, with special characters percent-encoded"


@dataclass(frozen=True)
class Address:
    url: str | None = field(default=None, repr=False)
    url_file: Path | None = None
    password_file: Path | None = None

    def parameters(self) -> dict[str, str]:
        """The parameters for libpq. The files are read each time, so a password can change. Raises StoreError."""
        if self.url_file:
            try:
                found = parse(_read(self.url_file, "state_url_file").strip())
            except ValueError as error:
                raise StoreError(f"state_url_file {self.url_file}: {error}") from None
        else:
            found = parse(self.url or "")
        if self.password_file:
            found["password"] = _read(self.password_file, "state_password_file").strip("\r\n")
        return found

    def __str__(self) -> str:
        try:
            found = self.parameters()
        except StoreError:
            return "the PostgreSQL database"
        server = ":".join(filter(None, (found.get("host", "localhost"), found.get("port"))))
        return f"the PostgreSQL database {server}/{found.get('dbname', '')}"


def parse(url: str) -> dict[str, str]:
    """Raises ValueError, which quotes no part of the URL."""
    from psycopg import Error
    from psycopg.conninfo import conninfo_to_dict

    if not url.startswith(SCHEMES):
        raise ValueError("the only URL that can hold the state starts with postgresql://")
    try:
        found = {key: str(value) for key, value in conninfo_to_dict(url).items()}
    except (Error, ValueError):
        raise ValueError(f"the URL cannot be read; {_EXAMPLE}") from None
    # Part of a password with an unescaped @ or / ends up in the host or the database name, which are shown.
    password_misplaced = "@" in found.get("host", "") + found.get("dbname", "")
    if password_misplaced or not url.isprintable() or found.get("port", "").strip("0123456789,"):
        raise ValueError(f"the URL cannot be read; {_EXAMPLE}")
    return found


def _read(path: Path, key: str) -> str:
    try:
        with path.open("rb") as file:
            text = file.read(_LONGEST_FILE).decode("utf-8-sig")
    except OSError as error:
        raise StoreError(f"cannot read {key} {path}: {error.strerror}") from None
    except UnicodeError:
        raise StoreError(f"{key} {path} is not UTF-8 text") from None
    if len(text.strip().splitlines()) != 1 or "\0" in text:
        raise StoreError(f"{key} {path} must hold one line")
    return text
