"""The output of `nvidia-smi nvlink -s` and `nvidia-smi nvlink -e`.

An inactive link is no fault in itself: a PCIe card lists links for which it has no bridge. The core finds the GPUs that
have fewer active links than their siblings, or than their model is wired for.
"""

import re
from collections import Counter
from dataclasses import dataclass, field

from msgspec.structs import replace

from healthguard.model.errors import Problem
from healthguard.model.report import Gpu, Report
from healthguard.model.signals import Scope
from healthguard.model.text import one_line
from healthguard.vendors.base import AS_DESIGNED, CAVEAT, Parsed
from healthguard.vendors.nvidia.models import is_superchip
from healthguard.vendors.readings import plausible, words

SOURCE = "nvidia-smi nvlink"

_LINE = re.compile(
    r"GPU ?(?P<index>\d{1,3}): *+(?P<model>[^\n(]{0,80}+)(?:\(UUID: *+(?P<uuid>[^\n)]{0,80}+)\)|(?=\s*+Link \d))"
    r"|Link ?(?P<link>\d{1,2}):(?P<value>(?:(?!Link ?\d|GPU ?\d)[^\n]){0,120}+)"
    r"|(?P<none>all links are inactive)|\n[^\w\n]{0,40}?(?:\.\.\.|\u2026)",
    re.IGNORECASE | re.ASCII,
)
_UUID = re.compile(r"GPU-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_ACTIVE = re.compile(r"\d{1,4}(?:[.,]\d+)? ?GB/s|\W*(?:active|sleep)", re.IGNORECASE)
_INACTIVE = re.compile(r"(?:\W|lt;)*inactive|0(?:\.0+)? ?GB/s", re.IGNORECASE)
_OTHER = re.compile(r"[^:]*:|\W*(?:N/A|Not Supported)", re.IGNORECASE)
"""What the other options of `nvlink` print for a link."""
_ALWAYS_WIRED = re.compile(r"(?!.*(?:PCIe|NVL)).*(?:[AVP]100-SXM|H100|\bH20|[BG][23]00\b(?<!GH200))", re.IGNORECASE)
"""The models whose boards have a wire for every link."""
_LINKS_OF_MODEL = {"P100": 4, "V100": 6, "A100": 12}
_LINKS_SINCE_H100 = 18

# The signals that each counter adds to, as in nvml/links.py. The last three are those of NVLink 5.
_COUNTERS = {
    "replay errors": ("nvlink_errors",),
    "crc errors": ("nvlink_errors",),
    "recovery errors": ("nvlink_errors", "nvlink_recoveries"),
    "total link recovery events": ("nvlink_errors", "nvlink_recoveries"),
    "effective errors": ("nvlink_errors",),
    "link recovery failed events": ("nvlink_recovery_failures",),
}


@dataclass
class _Block:
    """The lines under one GPU's heading."""

    gpu: Gpu
    position: int
    links: dict[int, bool | None] = field(default_factory=dict)
    """Whether each link is active. None if its line cannot be read."""
    all_inactive: bool = False
    shortened: bool = False
    counts: Counter[str] = field(default_factory=Counter)

    @property
    def inactive(self) -> list[int]:
        return [link for link, active in self.links.items() if active is False]


def parse_nvlink(text: str, node: str, file: str) -> Parsed:
    # Each of these starts with a fixed word, which is many times faster to find in a long log.
    if not (re.search(r"GPU ?\d+:", text) or re.search(r"gpu ?\d+:", text)):
        return Parsed([])
    blocks = _blocks(text)
    causes: dict[str, int] = {}
    reports = [*_status(blocks, node, causes), _counters(blocks, node)]
    problems = [Problem(file, text.count("\n", 0, at) + 1, cause) for cause, at in list(causes.items())[:20]]
    return Parsed([report for report in reports if report.gpus], problems)


def _blocks(text: str) -> list[_Block]:
    blocks: list[_Block] = []
    for found in _LINE.finditer(text):
        if found["index"]:
            # People replace UUIDs with a placeholder before they share a file.
            uuid = found["uuid"] if _UUID.fullmatch(found["uuid"] or "") else None
            blocks.append(_Block(Gpu(uuid, int(found["index"]), model=words(found["model"])), found.start()))
        elif not blocks:
            continue
        elif found["link"]:
            _take_link(blocks[-1], int(found["link"]), found["value"].strip())
        elif found["none"]:
            blocks[-1].all_inactive = True
        else:
            blocks[-1].shortened = True
    indexes = Counter(uuid for uuid, _ in {(block.gpu.uuid, block.gpu.index) for block in blocks})
    for block in blocks:
        block.gpu.uuid = block.gpu.uuid if indexes[block.gpu.uuid] == 1 else None
    return blocks


def _take_link(block: _Block, link: int, value: str) -> None:
    name, _, count = value.lower().partition(":")
    if name in _COUNTERS and (found := re.match(r"\s*(\d{1,18})\b", count)):
        block.counts.update(dict.fromkeys(_COUNTERS[name], int(found[1])))
    elif _INACTIVE.match(value):
        block.links[link] = False
    elif _ACTIVE.match(value):
        block.links.setdefault(link, True)
    elif not _OTHER.match(value) and not block.counts:
        block.links.setdefault(link, None)


def _counters(blocks: list[_Block], node: str) -> Report:
    gpus = {
        gpu.index: Gpu(gpu.uuid, gpu.index, model=gpu.model, signals=plausible(Scope.GPU, dict(block.counts)))
        for block in blocks
        if block.counts and (gpu := block.gpu)
    }
    report = Report(node, source=f"{SOURCE} -e", gpus=list(gpus.values()))
    if counted := [f"GPU {at} has {count}" for at, gpu in gpus.items() if (count := gpu.signals.get("nvlink_errors"))]:
        advice = "Only a count that grows is a fault, so read it again in a few minutes"
        report.notes[CAVEAT] = one_line(f"NVLink errors: {', '.join(counted)}. {advice}.")
    return report


def _status(blocks: list[_Block], node: str, causes: dict[str, int]) -> list[Report]:
    """The last block of each GPU is judged. Adds to `causes` what cannot be judged, each with its position."""
    latest: dict[int | None, _Block] = {}
    for block in blocks:
        if block.links or block.all_inactive:
            if (earlier := latest.get(block.gpu.index)) and _inactive_count(earlier) > _inactive_count(block):
                cause = "has fewer active links here than later; give each node and time its own file"
                causes.setdefault(f"GPU {block.gpu.index} {cause}", earlier.position)
            latest[block.gpu.index] = block
    models: dict[str | None, list[_Block]] = {}
    for block in latest.values():
        models.setdefault(block.gpu.model, []).append(block)
    if latest and not (last := blocks[-1]).counts and last.gpu.model in models and last.gpu.index not in latest:
        causes[f"the links of GPU {last.gpu.index} are cut off"] = last.position
    wired: list[Gpu] = []
    for siblings in models.values():
        if links := _wired_links(siblings, _count_links(siblings, causes)):
            wired += (replace(one.gpu, signals={"nvlinks_up": links}) for one in siblings if _inactive_count(one))
    report = Report(node, source=SOURCE, gpus=[block.gpu for block in latest.values()])
    inactive = [
        f"GPU {index}: {', '.join(map(str, block.inactive)) or 'all'}"
        for index, block in latest.items()
        if _inactive_count(block)
    ]
    is_wired = (gpu.signals.get("nvlinks_up") or _ALWAYS_WIRED.match(gpu.model or "") for gpu in report.gpus or ())
    if inactive and any(is_wired):
        advice = "MIG, a missing bridge or a virtual machine can turn links off by design"
        report.notes[CAVEAT] = f"Inactive NVLinks: {one_line('; '.join(inactive), 400)}. {advice}."
    return [report, Report(node, source=SOURCE + AS_DESIGNED, gpus=wired)]


def _inactive_count(block: _Block) -> float:
    return float("inf") if block.all_inactive else len(block.inactive)


def _count_links(siblings: list[_Block], causes: dict[str, int]) -> int:
    """Returns the most links that one GPU lists. A link that is cut off or unreadable counts as active."""
    most = max(max(block.links, default=-1) + 1 if block.shortened else len(block.links) for block in siblings)
    last = max(siblings, key=lambda block: block.position)
    for block in siblings:
        listed = len(block.links)
        is_cut = 0 < listed < most and (block.shortened or (block is last and max(block.links) == listed - 1))
        if is_damaged := is_cut or None in block.links.values():
            causes[f"the links of GPU {block.gpu.index} are cut off or damaged"] = block.position
        if block.inactive or not is_damaged:
            block.gpu.signals["nvlinks_up"] = float((most if is_cut else listed) - len(block.inactive))
    return most


def _wired_links(siblings: list[_Block], listed: int) -> int:
    """How many links each GPU should have up, or 0 if that is not known."""
    first = siblings[0].gpu
    if not _ALWAYS_WIRED.match(model := (first.model or "").upper()):
        return 0
    links = next((count for name, count in _LINKS_OF_MODEL.items() if name in model), _LINKS_SINCE_H100)
    # The smallest board has four GPUs. A virtual machine with fewer is often given no links at all.
    is_alone = len(siblings) < (2 if is_superchip(model) else 4) and all(
        one.gpu.index == place and not one.gpu.signals.get("nvlinks_up") for place, one in enumerate(siblings)
    )
    # Before the A100, most boards wire their eight GPUs to each other, and clouds rent out a part of a board.
    is_part = links < _LINKS_OF_MODEL["A100"] and 1 < len(siblings) < 8 and all(map(_inactive_count, siblings))
    return 0 if is_alone or is_part else listed or links
