"""The JSON of `amd-smi metric`, `amd-smi static` and `amd-smi list`.

`metric` knows a GPU only by its index; the other two say which GPU that is. Each partition that amd-smi lists is a GPU
here. `power.throttle_status` is not read, because a healthy busy card shows THROTTLED.
"""

import json
import re
from collections.abc import Iterator

from healthguard.model.errors import InputError, Problem
from healthguard.model.report import Gpu, Report, normal_pci
from healthguard.model.signals import Scope
from healthguard.vendors import readings
from healthguard.vendors.readings import Units, plausible, quantity, words

SOURCE = "amd-smi"

_GpuEntry = dict[str, object]

_FOLLOWS = re.compile(r'[^\S\n]*+(\[\s*+[{\]]|\{\s*+")')
_OPENS = re.compile("^" + _FOLLOWS.pattern, re.MULTILINE)
_INDEX = re.compile(r'"gpu"\s*+:\s*+"?\d')
_SECTION = re.compile(r'"(?:gpu_data|usage|power|clock|temperature|pcie|ecc|mem_usage|throttle|asic|bdf)"\s*+:')

# For each signal, the first path that has a value is used.
_FIELDS: dict[str, tuple[Units, tuple[str, ...]]] = {
    "util": (readings.PERCENT, ("usage.gfx_activity", "usage.gfx_usage")),
    "dram_active": (readings.PERCENT, ("usage.umc_activity",)),
    "memory_used": (readings.MEBIBYTES, ("mem_usage.used_vram",)),
    "memory_total": (readings.MEBIBYTES, ("mem_usage.total_vram",)),
    "temperature": (readings.CELSIUS, ("temperature.hotspot", "temperature.edge")),
    "memory_temperature": (readings.CELSIUS, ("temperature.mem",)),
    "power": (readings.WATTS, ("power.socket_power", "power.current_socket_power", "power.average_socket_power")),
    "sm_clock": (readings.MEGAHERTZ, ("clock.gfx_0.clk", "clock.gfx_0.cur_clk")),
    "sm_clock_max": (readings.MEGAHERTZ, ("clock.gfx_0.max_clk",)),
    "ecc_correctable": (readings.COUNT, ("ecc.total_correctable_count", "ecc.total_correctable")),
    "ecc_uncorrectable": (readings.COUNT, ("ecc.total_uncorrectable_count", "ecc.total_uncorrectable")),
    "pcie_replays": (readings.COUNT, ("pcie.replay_count",)),
    "pcie_width": (readings.LANES, ("pcie.width", "pcie.current_width")),
}
_NEVER_ZERO = {"temperature", "memory_temperature", "power", "sm_clock_max", "pcie_width"}
# The firmware fills a 16-bit field that it does not have with ones.
_UNFILLED = 0xFFFF
_VIOLATIONS = {
    "throttle_thermal": ("socket_thermal", "vr_thermal", "hbm_thermal", "prochot"),
    "throttle_power_cap": ("ppt",),
}


def looks_like_amd_smi(text: str) -> bool:
    return bool(_INDEX.search(text) and _SECTION.search(text) and _OPENS.search(text))


def parse_saved(text: str, node: str, file: str) -> list[Report] | None:
    return parse_amd_smi(text, node, file) if looks_like_amd_smi(text) else None


def parse_amd_smi(text: str, node: str, file: str) -> list[Report]:
    """Returns one report. If a GPU is listed several times, as with `--watch`, the last is used. Raises InputError."""
    entries = _entries(text, file)
    if not entries:
        raise InputError(Problem(file, None, "it lists no GPU; expected the output of `amd-smi metric --json`"))
    gpus = []
    for index, entry in entries.items():
        gpu = _identity(index, entry)
        try:
            gpu.signals = plausible(Scope.GPU, _values(entry))
        except ValueError as error:
            raise InputError(Problem(file, None, f"GPU {index}: {error}")) from None
        gpus.append(gpu)
    driver = next(filter(None, (_first(entry, "driver.version") for entry in entries.values())), None)
    return [Report(node, source=SOURCE, versions={"driver": driver} if driver else {}, gpus=gpus)]


def parse_amd_identities(text: str) -> dict[int, Gpu]:
    """By index, from `static`, `list`, or one after the other: only `list` has the UUID. Raises InputError."""
    return {index: _identity(index, entry) for index, entry in _entries(text, SOURCE).items()}


def _documents(text: str, file: str) -> Iterator[object]:
    """Each JSON document that starts a line, without the warnings and prompts around it."""
    opening = _OPENS.search(text)
    if not opening:
        raise InputError(Problem(file, None, "it holds no JSON; run amd-smi with --json"))
    while opening:
        try:
            document, end = json.JSONDecoder().raw_decode(text, opening.start(1))
        except json.JSONDecodeError as error:
            cut = "\n" not in text[error.pos :].rstrip() and not text.rstrip().endswith(("}", "]"))
            message = "the JSON is cut off" if cut or not text[error.pos :].strip() else f"not valid JSON: {error.msg}"
            raise InputError(Problem(file, error.lineno, message)) from None
        except (RecursionError, ValueError):
            raise InputError(Problem(file, None, "its JSON is nested too deeply, or has too long a number")) from None
        yield document
        opening = _FOLLOWS.match(text, end) or _OPENS.search(text, end)


def _entries(text: str, file: str) -> dict[int, _GpuEntry]:
    entries: dict[int, _GpuEntry] = {}
    for document in _documents(text, file):
        listed = document.get("gpu_data", document) if isinstance(document, dict) else document
        for entry in listed if isinstance(listed, list) else [listed]:
            if not isinstance(entry, dict) or "cpu" in entry or "core" in entry:
                continue
            index = (_first(entry, "gpu") or "").removesuffix(".0")
            if not re.fullmatch(r"[0-9]{1,4}", index):
                message = _first(entry, "error") or "an entry has no `gpu` index"
                raise InputError(Problem(file, None, f"not amd-smi's list of GPUs: {message}"))
            entries.setdefault(int(index), {}).update(entry)
    return dict(sorted(entries.items()))


def _at(entry: _GpuEntry, path: str) -> str | None:
    """A value as text, with its unit if it has one."""
    value: object = entry
    for key in path.split("."):
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    unit: object = None
    if isinstance(value, dict):
        unit = value.get("unit")
        value = value.get("value")
    if not isinstance(value, str | int | float) or not (text := words(str(value))):
        return None
    return f"{text} {unit}" if isinstance(unit, str) and words(unit) else text


def _first(entry: _GpuEntry, *paths: str) -> str | None:
    return next(filter(None, (_at(entry, path) for path in paths)), None)


def _identity(index: int, entry: _GpuEntry) -> Gpu:
    serials = (_at(entry, path) or "" for path in ("board.product_serial", "asic.asic_serial"))
    return Gpu(
        uuid=_first(entry, "uuid"),
        index=index,
        pci=normal_pci(_first(entry, "bdf", "bus.bdf") or ""),
        model=_first(entry, "asic.market_name", "board.product_name"),
        serial=next((serial for serial in serials if serial.strip("0x")), None),
        vbios=_first(entry, "vbios.version", "ifwi.version", "vbios.part_number", "ifwi.part_number"),
    )


def _values(entry: _GpuEntry) -> dict[str, float | None]:
    values: dict[str, float | None] = {}
    for signal, (units, paths) in _FIELDS.items():
        blanks = (None, 0, _UNFILLED) if signal in _NEVER_ZERO else (None,)
        found = (quantity(_at(entry, path), units) for path in paths)
        values[signal] = next((value for value in found if value not in blanks), None)
    for signal, causes in _VIOLATIONS.items():
        # Use the share of the time, as for the exporter. The status field is ACTIVE after even the briefest violation.
        shares = (quantity(_at(entry, f"throttle.{cause}_violation_activity"), readings.PERCENT) for cause in causes)
        known = [share for share in shares if share is not None and 0 <= share <= 1]
        values[signal] = float(max(known) >= 0.5) if known else None
    return values
