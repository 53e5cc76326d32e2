"""What commands read: policies and saved files."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from healthguard.config.policies import load_policy
from healthguard.model.errors import InputError, Problem
from healthguard.model.text import decode
from healthguard.policy.rules import Policy
from healthguard.terminal.files import opened, shown_name

if TYPE_CHECKING:
    from healthguard.adapters.formats.sections import Saved
    from healthguard.config.settings import Config

MAX_SAVED = 512 * 2**20
_URL = re.compile(r"[a-z]+://", re.IGNORECASE)


def chosen_policy(entries: list[str] | None, config_path: Path | None) -> tuple[Policy, "Config | None"]:
    """`--policy` goes before the configuration's policies."""
    if config_path is None:
        return load_policy(entries or []), None
    from healthguard.config.settings import load_config

    config = load_config(config_path)
    return (load_policy(entries, registry=config.registry) if entries else config.policy()), config


def extra_metrics(config: "Config | None") -> Mapping[str, str]:
    return config.metrics if config else {}


def read_saved(name: str) -> tuple[str, Problem | None]:
    """A file's text. Of a damaged or cut-off gzip file, the whole lines before the damage, and the problem."""
    data, damage = bytearray(), None
    try:
        with opened(name) as stream:
            while len(data) <= MAX_SAVED and (chunk := stream.read1(2**20)):
                data += chunk
    except InputError as error:
        del data[data.rfind(b"\n") + 1 :]
        if not data.strip():
            raise
        damage = replace(error.problems[0], line=data.count(b"\n") + 1)
    if len(data) > MAX_SAVED:
        raise InputError(Problem(shown_name(name), None, f"it is larger than {MAX_SAVED // 2**20} MiB"))
    return decode(bytes(data)), damage


def read_inputs(
    names: Sequence[str], node: str, policy: Policy, config: "Config | None", may_split: bool = False
) -> "Saved":
    """Reads files and asks URLs. `node` is for those that name no host. Raises InputError if nothing is known."""
    from healthguard.adapters.formats.saved import parse_saved
    from healthguard.adapters.formats.sections import Saved, Unread
    from healthguard.adapters.formats.several_files import joined

    files, metrics = dict[str, Saved](), extra_metrics(config)
    for name in dict.fromkeys(names):
        if _URL.match(name):
            from healthguard.tools.scrape_once import scrape

            files[name] = scrape(name, node, metrics, config.file.sources if config else ())
            continue
        found, damage = Saved(), None
        try:
            text, damage = read_saved(name)
            found = parse_saved(text, node, shown_name(name), metrics, policy.messages)
        except InputError as error:
            found.unread += [Unread(node, problem) for problem in error.problems]
        if damage:
            hosts = dict.fromkeys([report.node for report in found.reports] or [node])
            found.unread += [Unread(host, damage) for host in hosts]
        files[name] = found
    saved = joined(files, node, may_split and not any(map(_URL.match, names)))
    if not saved.reports and all(one.node == node for one in saved.unread):
        raise InputError(*(one.problem for one in saved.unread))
    return saved
