"""Which of a node's GRES indexes a GPU has, by gres.conf.

Depending on its version, Slurm numbers GPUs in one of three orders: as gres.conf lists their device files, as those
files sort, or (with AutoDetect) by PCI address. Where the orders differ, the index from each is a candidate.
MIG, `Include` and other vendors' device files are not supported.
"""

import re

from healthguard.adapters.schedulers.slurm.nodes import SlurmNode
from healthguard.adapters.schedulers.slurm.views import MIG_TYPE, count_gpus
from healthguard.model.drains import SickGpu
from healthguard.model.hosts import expand

_PAIR = re.compile(r'\b(\w++)=("[^"]*"|\S+)')
_FILE = re.compile(r"nvidia(\d{1,5})")


def candidates(gres_conf: str, node: SlurmNode, gpu: SickGpu) -> frozenset[int] | None:
    """The GRES indexes that this GPU may have. None if they cannot be worked out."""
    count, index = count_gpus(node.gres), gpu.identity.index
    try:
        minors, detected = _devices(gres_conf, node.name)
    except ValueError:
        return None
    if not count or gpu.minor is None or MIG_TYPE.search(node.gres):
        return None
    if detected and not minors:
        minors = list(range(count))
    if len(minors) != count or gpu.minor not in minors:
        return None
    by_file = {minors.index(gpu.minor), sorted(minors).index(gpu.minor)}
    if not detected:
        return frozenset(by_file)
    # The driver's index is the position by PCI address only if Slurm has every GPU.
    return frozenset({*by_file, index}) if index is not None and sorted(minors) == list(range(count)) else None


def listed_minors(gres_conf: str, name: str) -> list[int]:
    """The minors of a node's GPUs as gres.conf lists them. Empty if it does not."""
    try:
        return _devices(gres_conf, name)[0]
    except ValueError:
        return []


def _devices(gres_conf: str, name: str) -> tuple[list[int], bool]:
    """The minors of a node's GPUs as listed, and whether AutoDetect is on. Raises ValueError."""
    minors: list[int] = []
    detected = False
    for line in gres_conf.replace("\\\n", " ").splitlines():
        pairs = {key.lower(): value.strip('"') for key, value in _PAIR.findall(line.partition("#")[0])}
        if "nodename" in pairs and name not in expand(pairs["nodename"]):
            continue
        detected |= pairs.get("autodetect", "off").lower() != "off"
        if pairs.get("name") != "gpu":
            continue
        if "multiplefiles" in pairs:
            raise ValueError("a GPU has several files")
        for files in re.findall(r"(?:\[[^\[\]]*\]|[^,])+", pairs.get("file", "")):
            for file in _in_order(files.rpartition("/")[2]):
                if not (found := _FILE.fullmatch(file)):
                    raise ValueError(f"{file} is not an NVIDIA device")
                minors.append(int(found[1]))
    return minors, detected


def _in_order(files: str) -> list[str]:
    """`expand` sorts, and here the order as written counts."""
    stem, bracket, spans = files.removesuffix("]").partition("[")
    return [file for span in spans.split(",") for file in expand(f"{stem}[{span}]")] if bracket else [files]
