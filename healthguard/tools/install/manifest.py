"""Puts files under a root and remembers their checksums, so that it replaces and removes only what it wrote."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from healthguard.config.files import read_text
from healthguard.model.errors import UserError

RECORD = "/etc/healthguard/installed.json"


class Change(Struct, frozen=True):
    path: str
    """As the node sees it."""
    action: Literal["create", "replace", "chmod", "unchanged", "keep", "remove"]


class Wanted(Struct, frozen=True):
    path: str
    content: bytes
    mode: int
    handed_in: bool = False
    """The caller gave this very content, such as a new token, so it replaces whatever is there."""


class Record(Struct):
    version: Literal[1] = 1
    release: str = ""
    """Of the healthguard that the agent was last started from."""
    files: dict[str, str] = {}
    folders: list[str] = []


class Manifest:
    """Its methods raise UserError and OSError."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.record = Record()
        if self.place(RECORD).exists():
            try:
                self.record = msgspec.json.decode(read_text(self.place(RECORD)), type=Record)
            except ValueError as error:
                raise UserError(f"{self.place(RECORD)}: cannot read it ({error}); delete it and try again") from None

    def place(self, path: str) -> Path:
        place = self.root / path.lstrip("/")
        # An image's absolute links lead to the machine that builds it.
        if not place.parent.resolve().is_relative_to(self.root):
            raise UserError(f"{place.parent} leads out of {self.root}")
        return place

    def is_ours(self, path: str) -> bool:
        place = self.place(path)
        return not place.is_symlink() and place.is_file() and self.record.files.get(path) == _sum(place.read_bytes())

    def plan(self, wanted: Wanted) -> Change:
        place = self.place(wanted.path)
        if not os.path.lexists(place):
            return Change(wanted.path, "create")
        if place.is_symlink() or not place.is_file():
            return Change(wanted.path, "keep")
        if place.read_bytes() == wanted.content:
            return Change(wanted.path, "unchanged" if place.stat().st_mode & 0o7777 == wanted.mode else "chmod")
        return Change(wanted.path, "replace" if wanted.handed_in or self.is_ours(wanted.path) else "keep")

    def put(self, wanted: Wanted) -> None:
        action = self.plan(wanted).action
        if action == "keep":
            return
        if action != "unchanged":
            self._write(wanted.path, wanted.content, wanted.mode)
        self.record.files[wanted.path] = _sum(wanted.content)
        self.save()

    def save(self) -> None:
        place = self.place(RECORD)
        self._make_folder(place.parent)
        content = msgspec.json.format(msgspec.json.encode(self.record, order="deterministic")) + b"\n"
        if not place.exists() or place.read_bytes() != content:
            self._write(RECORD, content, 0o600)

    def removals(self) -> list[Change]:
        there = [path for path in self.record.files if os.path.lexists(self.place(path))]
        return [Change(path, "remove" if self.is_ours(path) else "keep") for path in there]

    def remove(self) -> None:
        for change in self.removals():
            if change.action == "remove":
                self.place(change.path).unlink()
        self.place(RECORD).unlink(missing_ok=True)
        for folder in sorted(self.record.folders, reverse=True):
            with suppress(OSError):  # Someone else has put a file there.
                self.place(folder).rmdir()

    def _make_folder(self, folder: Path) -> None:
        if not folder.is_dir():
            self._make_folder(folder.parent)
            folder.mkdir()
            folder.chmod(0o755)
            if folder != self.root:
                self.record.folders.append(f"/{folder.relative_to(self.root)}")

    def _write(self, path: str, content: bytes, mode: int) -> None:
        """By a rename, as Slurm may start a hook at any moment."""
        place = self.place(path)
        self._make_folder(place.parent)
        descriptor, draft = tempfile.mkstemp(dir=place.parent, prefix=".healthguard-")
        try:
            with open(descriptor, "wb") as stream:
                stream.write(content)
                stream.flush()
                os.fchmod(descriptor, mode)
                os.fsync(descriptor)
            os.replace(draft, place)
        finally:
            Path(draft).unlink(missing_ok=True)


def _sum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
