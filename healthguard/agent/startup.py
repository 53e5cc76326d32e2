"""Joins flags and the configuration file into settings, and hands them to a fresh interpreter.

The parsers of flags and YAML would take a quarter of the agent's memory for as long as it runs.
"""

import os
import sys
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from healthguard.agent.client import checked_urls
from healthguard.agent.config import read_config
from healthguard.agent.settings import Settings, node_name_mistake
from healthguard.model.errors import UserError


def settle(config: Path | None, flags: dict[str, Any]) -> Settings:
    """Flags that are not None go before the file. Raises UserError."""
    given = read_config(config) if config else {}
    settings = msgspec.convert(given | {key: value for key, value in flags.items() if value is not None}, Settings)
    if not settings.controller:
        raise UserError("name the controller with --controller, HEALTHGUARD_CONTROLLER or 'controller' in --config")
    if mistake := node_name_mistake(settings.node):
        raise UserError(f"--node {mistake}")
    try:
        checked_urls(settings.controller)
    except ValueError as error:
        raise UserError(str(error)) from None
    return settings


def become_agent(settings: Settings, json_log: bool) -> NoReturn:
    """Replaces this process, keeping its id. The settings go through memory: a check's arguments may be secret."""
    handed = os.memfd_create("settings", 0)
    os.pwrite(handed, msgspec.json.encode(settings), 0)
    # Modules must not come from the working folder, unless that is where this package came from.
    safe_path = [] if str(Path(__file__).parents[2]) == os.path.realpath(".") else ["-P"]
    form = "json" if json_log else "text"
    os.execv(sys.executable, [sys.executable, *safe_path, "-m", "healthguard.agent", str(handed), form])
