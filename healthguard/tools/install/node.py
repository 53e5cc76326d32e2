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
from healthguard.tools.install.manifest import Change, Manifest, Wanted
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
    """What is not given stays as the last installation left it."""

    controllers: tuple[str, ...] = ()
    token_file: Path | None = None
    ca_file: Path | None = None
    node: str | None = None
    python: str | None = None


class Outcome(Struct):
    dry_run: bool
    files: list[Change]
    commands: list[list[str]]
    slurm_conf: list[str] = []
    notes: list[str] = []


class Installer:
    """Its methods raise UserError and OSError. Only a `live` root has a systemd to start the agent."""

    def __init__(self, root: Path, live: bool, dry_run: bool) -> None:
        self._ledger = Manifest(root)
        self._root, self._live, self._dry_run = self._ledger.root, live, dry_run

    def install(self, order: InstallOptions) -> Outcome:
        ledger = self._ledger
        if ledger.place(f"{STATE}/healthguard.db").exists():
            raise UserError(
                f"a controller keeps its state in {ledger.place(STATE)}, which is the agent's folder; "
                f"stop it, move the folder to {STATE}-controller, and set its 'state' to that"
            )
        lines, notes = slurm_conf.lines_to_add(self._root, slurm_conf.read_settings(self._root))
        files = self._files(order, notes)
        changes = [ledger.plan(file) for file in files]
        notes += [f"{one.path} is the site's own; delete it to get ours" for one in changes if one.action == "keep"]
        # The agent reads its token for each post, and each job starts the hooks afresh.
        stale = ledger.record.release != __version__ or any(
            one.action in ("create", "replace") and one.path in (CONFIG, CA, UNIT) for one in changes
        )
        commands = [self._systemctl("enable", AGENT_UNIT)]
        if self._live:
            start = self._systemctl("restart" if stale else "start", AGENT_UNIT)
            commands = [self._systemctl("daemon-reload"), *commands, start]
        if not self._dry_run:
            if stale:
                ledger.record.release = ""  # So that a run which fails below leaves the restart to the next.
            for file in files:
                ledger.put(file)
            for command in commands:
                _run(command)
            ledger.record.release = __version__
            ledger.save()
        return Outcome(self._dry_run, changes, commands, lines, notes)

    def undo(self) -> Outcome:
        changes = self._ledger.removals()
        hooks_go = any(one.action == "remove" and one.path.startswith(slurm_conf.HOOKS) for one in changes)
        if hooks_go and (callers := slurm_conf.callers(self._root, slurm_conf.read_settings(self._root))):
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
            self._ledger.remove()
            for command in after:
                _run(command)
        notes = [f"{one.path} was edited, so it stays" for one in changes if one.action == "keep"]
        notes.append(
            f"{STATE} stays, and so do this node's marks: `healthguard uninstall` lifts those"
            if changes
            else "install-node has installed nothing here"
        )
        return Outcome(self._dry_run, changes, before + after, notes=notes)

    def _systemctl(self, *words: str) -> list[str]:
        return ["systemctl", *([] if self._live else [f"--root={self._root}"]), *words]

    def _files(self, order: InstallOptions, notes: list[str]) -> list[Wanted]:
        files = []
        if order.token_file:
            files.append(Wanted(TOKEN, _token(order.token_file), 0o600, handed_in=True))
        if order.ca_file:
            files.append(Wanted(CA, _certificates(order.ca_file), 0o644, handed_in=True))
        files.append(Wanted(CONFIG, self._config(order, notes).encode(), 0o600))
        files += [Wanted(f"{slurm_conf.HOOKS}/{hook}", shipped(hook).encode(), 0o755) for hook in ("prolog", "epilog")]
        service = unit(AGENT_UNIT, order.python or self._own_python(), ["agent", "--config", CONFIG])
        return [*files, Wanted(UNIT, service.encode(), 0o644)]

    def _config(self, order: InstallOptions, notes: list[str]) -> str:
        place = self._ledger.place(CONFIG)
        found = read_config(place) if place.exists() else {}
        given = _given(order)
        if place.exists() and not self._ledger.is_ours(CONFIG):
            for key, value in given.items():
                meant = str(place.parent / value) if key.endswith("_file") else value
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
        """As the node will see it. The hooks start it in isolation, so it is tried that way."""
        finds = "import importlib.util as it, sys; sys.exit(not it.find_spec('healthguard'))"
        if subprocess.run([sys.executable, "-I", "-c", finds], capture_output=True).returncode:
            raise UserError(
                "the hooks cannot use a healthguard from PYTHONPATH or `pip install --user`; "
                "install it in a virtual environment"
            )
        python = Path(sys.executable)
        return os.path.join("/", python.relative_to(self._root)) if python.is_relative_to(self._root) else str(python)


def _given(order: InstallOptions) -> dict[str, Any]:
    try:
        urls = checked_urls(order.controllers) if order.controllers else None
    except ValueError as error:
        raise UserError(str(error)) from None
    if order.node is not None and (mistake := node_name_error(order.node)):
        raise UserError(f"--node {mistake}")
    given = {
        "controller": urls,
        "node": order.node,
        "token_file": order.token_file and Path(TOKEN).name,
        "ca_file": order.ca_file and Path(CA).name,
    }
    return {key: value for key, value in given.items() if value}


def _token(file: Path) -> bytes:
    """The controller's secret, or an operator's token, must not be copied to every node by a slip."""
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
        cause = "there is no systemctl on PATH"
    except subprocess.TimeoutExpired:
        cause = f"it did not end within {SYSTEMCTL_SECONDS} seconds"
    else:
        if not done.returncode:
            return
        cause = one_line(done.stderr.decode(errors="replace"), 500) or f"exit code {done.returncode}"
    raise UserError(f"`{' '.join(command)}` failed: {cause}\nMend that, and run this command again.")
