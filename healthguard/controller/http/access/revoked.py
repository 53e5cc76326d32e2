"""The file of revoked tokens: a line for each token, or for all tokens that a principal got before some time.

version 1
token 5d41402abc4b2a76
operator 'Ada L' before 2027-01-05T10:00:00+00:00   # left
node gpu[01-08] before 2027-01-05T10:00:00+00:00
"""

import fcntl
import math
import os
import re
import shlex
from datetime import UTC, datetime
from pathlib import Path

from healthguard.config.files import read_bytes
from healthguard.controller.http.access.tokens import Principal, Role, token_id
from healthguard.model.errors import InputError, Problem, UserError
from healthguard.model.hosts import expand, normal, same_host, short
from healthguard.model.text import decode, one_line

_FORMS = "write `token ID`, or `node`, `operator` or `viewer` with a name and, if wanted, `before TIME`"
_REMEMBERED = 131_072


def id_in(text: str) -> str:
    """The id in a text that is either a token or a token's id. Raises ValueError."""
    if re.fullmatch(r"[0-9a-fA-F]{16}", text):
        return text.lower()
    if re.fullmatch(r"eyJ[\w\-]+\.[\w\-]+\.[\w\-=]+", text, re.ASCII):
        return token_id(text)
    raise ValueError("this is neither a token nor a token's id, which is 16 hexadecimal digits")


class RevokedTokens:
    def __init__(self, text: str = "", file: str = "") -> None:
        """Raises InputError."""
        self.text = text
        self.lines: set[str] = set()
        """The entries, without comments. A whole token is replaced by its id."""
        self._ids: set[str] = set()
        self._people: dict[tuple[str, str], float] = {}
        self._nodes: dict[str, list[tuple[str, float]]] = {}
        self._verdicts: dict[str, bool] = {}
        for number, line in enumerate(text.split("\n"), 1):
            try:
                if words := shlex.split(line.replace("\xa0", " "), comments=True):
                    self._take(words[0].lower(), words[1:])
            except ValueError as error:
                raise InputError(Problem(file, number, one_line(str(error)))) from None

    def _take(self, kind: str, words: list[str]) -> None:
        match kind, words:
            case "version", ["1"]:
                return
            case "version", _:
                raise ValueError("this release reads version 1 only")
            case "token", [text]:
                words = [id_in(text)]
                self._ids.update(words)
            case "node" | "operator" | "viewer", [name]:
                self._ban(kind, name, math.inf)
            case "node" | "operator" | "viewer", [name, word, moment] if word.lower() == "before":
                self._ban(kind, name, _moment(moment))
            case _:
                raise ValueError(_FORMS)
        self.lines.add(shlex.join([kind, *words]))

    def _ban(self, kind: str, name: str, before: float) -> None:
        if kind == Role.NODE:
            for host in map(normal, expand(name)):
                self._nodes.setdefault(short(host), []).append((host, before))
        else:
            key = kind, name.strip().casefold()
            self._people[key] = max(before, self._people.get(key, 0.0))

    def covers(self, principal: Principal) -> bool:
        """A token for several nodes is revoked if any of them is, because each of those machines had it."""
        if not self.lines:
            return False
        verdict = self._verdicts.get(principal.token)
        if verdict is None:
            if len(self._verdicts) >= _REMEMBERED:
                self._verdicts.clear()
            verdict = self._verdicts[principal.token] = self._judge(principal)
        return verdict

    def _judge(self, principal: Principal) -> bool:
        if principal.token in self._ids:
            return True
        if principal.nodes is None:
            return principal.issued < self._people.get((principal.role, principal.name.strip().casefold()), 0.0)
        return any(
            principal.issued < before and same_host(host, name)
            for name in principal.nodes
            for host, before in self._nodes.get(short(name), ())
        )


def _moment(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"'{text}' is not a time; write it like 2027-01-05T10:00:00Z") from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def read_revoked(path: Path) -> RevokedTokens:
    """A file that is not there yet revokes nothing. Raises InputError."""
    return RevokedTokens(decode(read_bytes(path)), str(path)) if os.path.lexists(path) else RevokedTokens()


def principal_line(role: Role, name: str, now: float) -> str:
    return f"{role} {shlex.quote(name)} before {datetime.fromtimestamp(now, UTC).isoformat()}"


def append(path: Path, line: str) -> None:
    """Writes in place, so that the file keeps its owner and mode. Raises UserError."""
    RevokedTokens(line, "the new line")
    try:
        with path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            # Fail on a bad file, because the controller would ignore all of it, and so the new line too.
            read_revoked(path)
            file.seek(0)
            before = file.read()
            if b"\0" in before:
                raise UserError(f"{path}: save it as UTF-8, or add this line yourself: {line}")
            lead = "version 1\n" if not before else "" if before.endswith(b"\n") else "\n"
            file.write(f"{lead}{line}\n".encode())
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise UserError(f"cannot write to {path} ({error.strerror}); add this line to it yourself: {line}") from None
