"""The secrets, the revoked tokens and the certificate, as their files have them now. A bad file changes nothing."""

import asyncio
import ipaddress
import math
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

import structlog

from healthguard.adapters.schedulers.kubernetes.identity import TokenReviewer
from healthguard.config.files import read_bytes
from healthguard.config.settings import Config, ConfigFile, split_address
from healthguard.config.trust import is_loopback
from healthguard.controller.http.access.accounts import Accounts
from healthguard.controller.http.access.revoked import Revoked
from healthguard.controller.http.access.tls import Tls
from healthguard.controller.http.access.tokens import Tokens, secret_in
from healthguard.model.errors import UserError
from healthguard.model.text import decode

log = structlog.get_logger()

LOOK_EVERY = 0.5
SETTLE = 0.05
"""A changed file is read again after this long, in case it was half written."""
FILES = ("secret_file", "old_secret_file", "revoked_file", "tls")


class Keys:
    def __init__(self, tokens: Tokens | None = None, accounts: Accounts | None = None) -> None:
        self.tokens, self.accounts = tokens, accounts
        self.revoked = Revoked()
        self.tls: Tls | None = None
        self.own_host: str | None = None
        self.own_origin: str | None = None
        """Of our page behind a proxy, which may pass on another `Host`."""
        self.errors: dict[str, str] = {}
        """By the key of each file whose present content is not in use."""
        self._file = ConfigFile()
        self._secret, self._old_secret = self._in_use = b"", b""
        self._taken: dict[str, object] = {}
        self._keep: Callable[[str], None] | None = None
        self._looking, self._looked = asyncio.Lock(), -math.inf

    @classmethod
    def open(cls, config: Config) -> "Keys":
        """Raises UserError."""
        keys, file = cls(), config.file
        keys._file, outside = file, urlsplit(file.external_url or "")
        if outside.hostname:
            place = outside.netloc.lower().removesuffix(":443" if outside.scheme == "https" else ":80")
            keys.own_host, keys.own_origin = outside.hostname, f"{outside.scheme}://{place}"
        if file.old_secret_file and not file.secret_file:
            raise UserError("`old_secret_file` needs a `secret_file`")
        keys._taken = keys._read()
        for name in keys._taken:
            keys._load(name)
        keys._use_secrets()
        if file.service_accounts:
            from healthguard.adapters.schedulers.kubernetes.settings import reviewing_cluster

            keys.accounts = Accounts(file.service_accounts, TokenReviewer(reviewing_cluster(file.schedulers)))
        return keys

    def address(self, listen: str) -> tuple[str, int]:
        """Where it is safe to listen. It logs what an operator should know of that."""
        host, port = split_address(listen)
        if self.tokens is None and self.accounts is None:
            log.warning("there is no secret_file, so no token is asked for and the controller listens on loopback only")
            return host if is_loopback(host) else "127.0.0.1", port
        if self.tokens is None:
            log.warning("there is no secret_file, so people can look and operate from this machine or pod only")
        if self.tls is None and not is_loopback(host):
            log.warning("tokens cross the network unencrypted; set `tls`, unless a proxy or mesh provides it")
        if self.tls and self.tls.certificate.out_of_date:
            log.error("clients will refuse the certificate", cause=self.tls.certificate.out_of_date)
        return host, port

    def is_own(self, host_header: str) -> bool:
        """Whether no stranger can have pointed this name at us."""
        try:
            host = (urlsplit(f"//{host_header}").hostname or "").rstrip(".")
            return host in ("localhost", self.own_host) or bool(ipaddress.ip_address(host))
        except ValueError:
            return False

    def remember(self, stored: str | None, keep: Callable[[str], None]) -> None:
        """The store has a copy of the revoked tokens, so that a lost file and a restart revoke no fewer."""
        self._keep, path = keep, self._file.revoked_file
        if path and stored and _absent(path):
            self.revoked = Revoked(stored, str(path))
            self._complain("revoked_file", f"{path}: there is no such file")
        elif path and self.revoked.text != (stored or ""):
            self._tell_undone(Revoked(stored or "", str(path)))
            keep(self.revoked.text)

    async def follow(self) -> None:
        failing = None
        while True:
            await self.look()
            if self.accounts and self.accounts.error != failing and (failing := self.accounts.error):
                log.error("new ServiceAccount tokens cannot be checked", cause=failing)
            await asyncio.sleep(LOOK_EVERY)

    async def look(self) -> None:
        """Takes up what has changed. Callers that come at once share one reading."""
        asked = time.monotonic()
        if not self._taken:
            return
        async with self._looking:
            if self._looked >= asked:
                return
            await asyncio.sleep(max(0.0, self._looked + SETTLE - time.monotonic()))
            self._looked = time.monotonic()
            seen = await asyncio.to_thread(self._read)
            if seen == self._taken and "tls" not in self.errors:
                return
            await asyncio.sleep(SETTLE)
            if await asyncio.to_thread(self._read) != seen:
                return
            revoked = self.revoked
            # A certificate that was not valid yet becomes so with no change to its file.
            for name in [name for name in seen if seen[name] != self._taken[name] or name in self.errors]:
                await self._reload(name)
            self._taken = seen
            self._use_secrets()
            if self.revoked.text != revoked.text:
                self._tell_undone(revoked)
                if self._keep:
                    self._keep(self.revoked.text)

    def _tell_undone(self, before: Revoked) -> None:
        """A file that takes the place of a lost one, or a standby's old copy, may lack lines that nobody removed."""
        for line in sorted(before.lines - self.revoked.lines):
            log.warning("a line has left revoked_file, and revokes nothing any more", line=line)

    async def _reload(self, name: str) -> None:
        try:
            await asyncio.to_thread(self._load, name)
        except UserError as error:
            self._complain(name, str(error))
        else:
            self.errors.pop(name, None)
            log.info("reloaded", key=name)

    def _complain(self, name: str, cause: str) -> None:
        if self.errors.get(name) != cause:
            log.error("a file is bad; what it last held stays in force", key=name, cause=cause)
        self.errors[name] = cause

    def _read(self) -> dict[str, object]:
        file = self._file
        single = {"old_secret_file": file.old_secret_file, "secret_file": file.secret_file}
        seen: dict[str, object] = {name: _content(path) for name, path in single.items() if path}
        if file.revoked_file:
            seen["revoked_file"] = _content(file.revoked_file)
        if file.tls:
            seen["tls"] = _content(file.tls.cert_file), _content(file.tls.key_file)
        return seen

    def _load(self, name: str) -> None:
        file = self._file
        if name == "tls" and file.tls:
            if self.tls:
                self.tls.renew()
            else:
                self.tls = Tls(file.tls)
        elif name == "revoked_file" and (path := file.revoked_file):
            if self.revoked.entries or not _absent(path):
                self.revoked = Revoked(decode(read_bytes(path)), str(path))
        elif name == "old_secret_file" and (path := file.old_secret_file):
            data = b"" if _absent(path) else read_bytes(path)
            self._old_secret = secret_in(data, path) if data.strip() else b""
        elif name == "secret_file" and (path := file.secret_file):
            self._secret = secret_in(read_bytes(path), path)

    def _use_secrets(self) -> None:
        """Both at once, so that a secret which moves from one file to the other is never in neither."""
        if self._secret and (secrets := (self._secret, self._old_secret)) != self._in_use:
            self.tokens, self._in_use = Tokens(*secrets), secrets

    async def close(self) -> None:
        if self.accounts:
            await self.accounts.close()


def _absent(path: Path) -> bool:
    """Not so a file in a folder that we may not enter."""
    try:
        path.stat()
    except (OSError, ValueError) as error:
        return isinstance(error, FileNotFoundError)
    return False


def _content(path: Path) -> bytes | str:
    try:
        return read_bytes(path)
    except UserError as error:
        return str(error)
