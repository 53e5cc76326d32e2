"""Installs the agent's unit, its configuration and the Slurm hooks on a node or in an image, and removes them."""

import json
import os
import ssl
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jwt
from msgspec import Struct

from healthguard import __version__
from healthguard.agent.client import checked_urls
from healthguard.agent.config import read_config
from healthguard.agent.settings import node_name_error
from healthguard.config.files import read_text
from healthguard.model.errors import UserError
from healthguard.model.text import one_line
from healthguard.tools.install import slurm_conf
from healthguard.tools.install.manifest import DesiredFile, FileChange, Manifest
from healthguard.tools.install.shipped import AGENT_UNIT, shipped, unit

CONFIG = "/etc/healthguard/agent.yaml"
TOKEN = "/etc/healthguard/agent.token"
CA = "/etc/healthguard/agent-ca.pem"
UNIT = f"/etc/systemd/system/{AGENT_UNIT}"
STATE = "/var/lib/healthguard"
SYSTEMCTL_SECONDS = 120

_HEADING = """\
# healthguard's node agent. docs/agent.md has every key, with site checks and repair steps.
# Once you edit this file, `healthguard install-node` leaves it alone. Restart healthguard-agent after a change.
version: 1
"""


@dataclass(frozen=True)
class InstallOptions:
    """An option that is not given keeps its value from the last installation."""

    controllers: tuple[str, ...] = ()
    token_file: Path | None = None
    ca_file: Path | None = None
    node: str | None = None
    python: str | None = None


class InstallResult(Struct):
    dry_run: bool
    files: list[FileChange]
    commands: list[list[str]]
    slurm_conf: list[str] = []
    notes: list[str] = []


class Installer:
    """Implements `healthguard install-node`. Its methods raise UserError and OSError.

    A `live` root is the running machine, where systemd can start the agent. Any other root is an image.
    """

    def __init__(self, root: Path, live: bool, dry_run: bool) -> None:
        self._manifest = Manifest(root)
        self._root, self._live, self._dry_run = self._manifest.root, live, dry_run

    def install(self, options: InstallOptions) -> InstallResult:
        manifest = self._manifest
        if manifest.resolve(f"{STATE}/healthguard.db").exists():
            raise UserError(
                f"a controller keeps its state in {manifest.resolve(STATE)}, which is the agent's folder; "
                f"stop it, move the folder to {STATE}-controller, and set its 'state' to that"
            )
        lines, notes = slurm_conf.lines_to_add(self._root, slurm_conf.read_settings(self._root))
        files = self._files(options, notes)
        changes = [manifest.plan(file) for file in files]
        notes += [f"{one.path} is the site's own; delete it to get ours" for one in changes if one.action == "keep"]
        # A new token or hook needs no restart: the agent reads its token for each post, and each job starts the hooks.
        needs_restart = manifest.record.release != __version__ or any(
            one.action in ("create", "replace") and one.path in (CONFIG, CA, UNIT) for one in changes
        )
        commands = [self._systemctl("enable", AGENT_UNIT)]
        if self._live:
            start = self._systemctl("restart" if needs_restart else "start", AGENT_UNIT)
            commands = [self._systemctl("daemon-reload"), *commands, start]
        if not self._dry_run:
            if needs_restart:
                # If this run fails below, the next run must still restart the agent.
                manifest.record.release = ""
            for file in files:
                manifest.put(file)
            for command in commands:
                _run(command)
            manifest.record.release = __version__
            manifest.save()
        return InstallResult(self._dry_run, changes, commands, lines, notes)

    def undo(self) -> InstallResult:
        changes = self._manifest.removals()
        removes_hooks = any(one.action == "remove" and one.path.startswith(slurm_conf.HOOKS) for one in changes)
        if removes_hooks and (callers := slurm_conf.hook_callers(self._root, slurm_conf.read_settings(self._root))):
            raise UserError(
                f"{callers[0].where}: Slurm still runs our {callers[0].key}, and drains a node whose hook is missing; "
                "take it out and run `scontrol reconfigure` first"
            )
        before, after = [], []
        if any(one.path == UNIT for one in changes):
            before = [self._systemctl("disable", *(["--now"] if self._live else []), AGENT_UNIT)]
            after = [self._systemctl("daemon-reload")] if self._live else []
        if not self._dry_run:
            for command in before:
                _run(command)
            self._manifest.remove()
            for command in after:
                _run(command)
        notes = [f"{one.path} was edited, so it stays" for one in changes if one.action == "keep"]
        notes.append(
            f"{STATE} stays, and so do this node's marks: `healthguard uninstall` lifts those"
            if changes
            else "install-node has installed nothing here"
        )
        return InstallResult(self._dry_run, changes, before + after, notes=notes)

    def _systemctl(self, *words: str) -> list[str]:
        return ["systemctl", *([] if self._live else [f"--root={self._root}"]), *words]

    def _files(self, options: InstallOptions, notes: list[str]) -> list[DesiredFile]:
        files = []
        if options.token_file:
            files.append(DesiredFile(TOKEN, _token(options.token_file), 0o600, overwrite=True))
        if options.ca_file:
            files.append(DesiredFile(CA, _certificates(options.ca_file), 0o644, overwrite=True))
        files.append(DesiredFile(CONFIG, self._config(options, notes).encode(), 0o600))
        files += [
            DesiredFile(f"{slurm_conf.HOOKS}/{hook}", shipped(hook).encode(), 0o755) for hook in ("prolog", "epilog")
        ]
        service = unit(AGENT_UNIT, options.python or self._own_python(), ["agent", "--config", CONFIG])
        return [*files, DesiredFile(UNIT, service.encode(), 0o644)]

    def _config(self, options: InstallOptions, notes: list[str]) -> str:
        path = self._manifest.resolve(CONFIG)
        found = read_config(path) if path.exists() else {}
        given = _given(options)
        if path.exists() and not self._manifest.is_ours(CONFIG):
            for key, value in given.items():
                meant = str(path.parent / value) if key.endswith("_file") else value
                if found.get(key) != meant:
                    notes.append(f"{CONFIG} does not have what you gave; set `{key}: {json.dumps(value)}` in it")
        kept = {key: found[key] for key in ("controller", "node") if found.get(key)}
        kept |= {key: Path(found[key]).name for key in ("token_file", "ca_file") if found.get(key)}
        settings = kept | given
        if "controller" not in settings:
            raise UserError("name the controller with --controller")
        if "," in settings["controller"]:
            settings["controller"] = settings["controller"].split(",")
        if "token_file" not in settings:
            notes.append("the agent has no token, and only a controller with no secret_file takes its reports")
        return _HEADING + "".join(f"{key}: {json.dumps(settings[key])}\n" for key in sorted(settings))

    def _own_python(self) -> str:
        """The path of this Python, as the node will see it. It must find healthguard with -I, as the hooks use that."""
        finds = "import importlib.util as it, sys; sys.exit(not it.find_spec('healthguard'))"
        if subprocess.run([sys.executable, "-I", "-c", finds], capture_output=True).returncode:
            raise UserError(
                "the hooks cannot use a healthguard from PYTHONPATH or `pip install --user`; "
                "install it in a virtual environment"
            )
        python = Path(sys.executable)
        return os.path.join("/", python.relative_to(self._root)) if python.is_relative_to(self._root) else str(python)


def _given(options: InstallOptions) -> dict[str, Any]:
    try:
        urls = checked_urls(options.controllers) if options.controllers else None
    except ValueError as error:
        raise UserError(str(error)) from None
    if options.node is not None and (name_error := node_name_error(options.node)):
        raise UserError(f"--node {name_error}")
    given = {
        "controller": urls,
        "node": options.node,
        "token_file": options.token_file and Path(TOKEN).name,
        "ca_file": options.ca_file and Path(CA).name,
    }
    return {key: value for key, value in given.items() if value}


def _token(file: Path) -> bytes:
    """Accepts only a node's token, so that no secret or operator's token is copied to every node by mistake."""
    token = read_text(file, 65536).strip()
    try:
        role = jwt.decode(token, options={"verify_signature": False}).get("role")
    except (jwt.InvalidTokenError, ValueError):
        role = None
    if role != "node":
        raise UserError(f"{file}: it must hold one node's token, as `healthguard token --node` prints it")
    return f"{token}\n".encode()


def _certificates(file: Path) -> bytes:
    text = read_text(file)
    if "PRIVATE KEY" in text:
        raise UserError(f"{file}: it holds a private key; give the nodes the certificate alone")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text.encode("ascii", "ignore").decode())
    except (ssl.SSLError, ValueError):
        raise UserError(f"{file}: it holds no certificate in PEM form") from None
    return text.encode()


def _run(command: list[str]) -> None:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=SYSTEMCTL_SECONDS)
    except FileNotFoundError:
        error = "there is no systemctl on PATH"
    except subprocess.TimeoutExpired:
        error = f"it did not end within {SYSTEMCTL_SECONDS} seconds"
    else:
        if not done.returncode:
            return
        error = one_line(done.stderr.decode(errors="replace"), 500) or f"exit code {done.returncode}"
    raise UserError(f"`{' '.join(command)}` failed: {error}\nMend that, and run this command again.")
