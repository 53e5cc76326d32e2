"""Joins what several files say. Those that name no host are about one node, unless they cannot be."""

import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath

from msgspec.structs import replace

from healthguard.adapters.formats.sections import Saved, Unread
from healthguard.model.hosts import MAX_NAME


def joined(files: Mapping[str, Saved], unnamed: str, may_split: bool) -> Saved:
    """If two files hold the same command's output, as from a loop over nodes, each file is a node with its name."""
    names = _node_names(list(files)) if may_split and _clash(list(files.values()), unnamed) else {}
    saved = Saved()
    for file, found in files.items():
        name = names.get(file, unnamed)
        saved.reports += [replace(one, node=name) if one.node == unnamed else one for one in found.reports]
        saved.unread += [Unread(name, one.problem) if one.node == unnamed else one for one in found.unread]
    return saved


def _clash(files: list[Saved], unnamed: str) -> bool:
    """Whether a later file would replace the readings of a device that is not known to be the same one."""
    seen: dict[object, tuple[int, str | None, frozenset[str]]] = {}
    for number, found in enumerate(files):
        for place, uuid, signals in _devices(found, unnamed):
            first, known, before = seen.setdefault(place, (number, uuid, signals))
            # Two queries can share a signal. A fault can add a signal to the same query, or take some away.
            is_same_query = signals <= before or before <= signals
            if first != number and (uuid != known if uuid and known else is_same_query):
                return True
    return False


def _devices(found: Saved, unnamed: str) -> Iterator[tuple[object, str | None, frozenset[str]]]:
    """Each device's source and place, its UUID, and the names of its GPU signals."""
    for report in (one for one in found.reports if one.node == unnamed):
        for position, gpu in enumerate(report.gpus or ()):
            place = next(key for key in (gpu.index, gpu.pci, position) if key is not None)
            if gpu.signals:
                yield (report.source, place), gpu.uuid, frozenset(gpu.signals)
        for port in report.ports or ():
            yield (report.source, port.name), None, frozenset()


def _node_names(files: list[str]) -> dict[str, str]:
    names = [PurePath(file.removesuffix(".gz")).stem.partition(".")[0] for file in files]
    names = names if len({name.lower() for name in names}) == len(files) else files
    return {
        file: re.sub(r"[^\w-]+", "-", name).strip("-")[-MAX_NAME:] or "-"
        for file, name in zip(files, names, strict=True)
    }
