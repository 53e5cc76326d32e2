"""What commands read: policies and saved files."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from healthguard.config.policies import load_policy
from healthguard.model.errors import InputError, Problem
from healthguard.model.text import decode
from healthguard.policy.rules import Policy
from healthguard.terminal.files import opened, shown_name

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


def read_saved(name: str) -> str:
    with opened(name) as stream:
        data = bytearray()
        while chunk := stream.read(2**20):
            data += chunk
            if len(data) > MAX_SAVED:
                raise InputError(Problem(shown_name(name), None, f"it is larger than {MAX_SAVED // 2**20} MiB"))
    return decode(bytes(data))
