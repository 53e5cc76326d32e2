"""Reads the hooks and systemd units of the slurm/ folder, and fills in a unit for one machine."""

import re
from collections.abc import Sequence
from pathlib import Path

from healthguard.model.errors import UserError

AGENT_UNIT = "healthguard-agent.service"
CONTROLLER_UNIT = "healthguard-controller.service"


def shipped(name: str) -> str:
    """The text of one file. The folder is inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[2]
    folder = package / "shipped" if (package / "shipped").is_dir() else package.parent
    return (folder / "slurm" / name).read_text()


def unit(name: str, python: str, arguments: Sequence[str], user: str | None = None) -> str:
    """Raises UserError."""
    if not python.startswith("/") or set(python) & set("\"'\\$"):
        raise UserError(f"systemd cannot start {python!r}: it needs a full path with no quote, backslash or $")
    command = " ".join(map(_quote, [python, "-P", "-m", "healthguard", *arguments]))
    text = re.sub(r"(?m)^ExecStart=.*", lambda _: f"ExecStart={command}", shipped(name))
    return re.sub(r"(?m)^User=.*", lambda _: f"User={user}", text) if user else text


def _quote(text: str) -> str:
    if not text.isprintable():
        raise UserError(f"a systemd unit cannot hold the path {text!r}")
    if re.fullmatch(r"[\w/.+@:-]+", text, re.ASCII):
        return text
    return '"' + text.translate(str.maketrans({"\\": "\\\\", '"': '\\"', "%": "%%", "$": "$$"})) + '"'
