"""The JSON of `amd-smi metric`, `amd-smi static` and `amd-smi list`.

`metric` knows a GPU only by its index; the other two say which GPU that is. Each partition that amd-smi lists is a GPU
here. `power.throttle_status` is not read, because a healthy busy card shows THROTTLED.
"""

import re

from healthguard.model.errors import InputError, Problem
from healthguard.model.report import Gpu, Report, normal_pci
from healthguard.model.signals import Scope
from healthguard.vendors import readings
from healthguard.vendors.base import Parsed
from healthguard.vendors.json_output import documents, has_json
from healthguard.vendors.readings import Units, plausible, quantity, words

SOURCE = "amd-smi"

_GpuEntry = dict[str, object]

_INDEX = re.compile(r'"gpu"\s*+:\s*+"?\d')
_SECTION = re.compile(
    r'"(?:gpu_data|usage|power|clock|temperature|pcie|ecc(?:_blocks)?|mem_usage|throttle|asic|bdf|limit)"\s*+:'
)
_ANY = re.compile("")

# For each signal, the first path that has a value is used.
_FIELDS: dict[str, tuple[Units, tuple[str, ...]]] = {
    "util": (readings.PERCENT, ("usage.gfx_activity", "usage.gfx_usage")),
    "dram_active": (readings.PERCENT, ("usage.umc_activity",)),
    "memory_used": (readings.MEBIBYTES, ("mem_usage.used_vram",)),
    "memory_total": (readings.MEBIBYTES, ("mem_usage.total_vram",)),
    "temperature": (readings.CELSIUS, ("temperature.hotspot", "temperature.edge")),
    "memory_temperature": (readings.CELSIUS, ("temperature.mem",)),
    "memory_temperature_limit": (readings.CELSIUS, ("limit.slowdown_vram_temperature",)),
    "power": (readings.WATTS, ("power.socket_power", "power.current_socket_power", "power.average_socket_power")),
    "sm_clock": (readings.MEGAHERTZ, ("clock.gfx_0.clk", "clock.gfx_0.cur_clk")),
    "sm_clock_max": (readings.MEGAHERTZ, ("clock.gfx_0.max_clk",)),
    "ecc_correctable": (readings.COUNT, ("ecc.total_correctable_count", "ecc.total_correctable")),
    "ecc_uncorrectable": (readings.COUNT, ("ecc.total_uncorrectable_count", "ecc.total_uncorrectable")),
    "pcie_replays": (readings.COUNT, ("pcie.replay_count",)),
    "pcie_width": (readings.LANES, ("pcie.width", "pcie.current_width")),
}
_NEVER_ZERO = {"temperature", "memory_temperature", "memory_temperature_limit", "power", "sm_clock_max", "pcie_width"}
# The firmware fills a 16-bit field that it does not have with ones.
_BLANKS = (0, 0xFFFF)
_VIOLATIONS = {
    "throttle_thermal": ("socket_thermal", "vr_thermal", "hbm_thermal", "prochot"),
    "throttle_power_cap": ("ppt",),
}


def parse_saved(text: str, node: str, file: str) -> Parsed:
    if not (_INDEX.search(text) and _SECTION.search(text) and has_json(text)):
        return Parsed([])
    problems: list[Problem] = []
    entries = _entries(text, _INDEX, file, problems)
    return Parsed([_report(entries, node, file, problems)] if entries else [], problems)


def parse_amd_smi(text: str, node: str, file: str, static: str = "") -> list[Report]:
    """Returns one report. `static` is the output of `amd-smi static`, for the GPUs' limits. Raises InputError."""
    entries, problems = _all_entries(text, file), list[Problem]()
    if not entries:
        raise InputError(Problem(file, None, "it lists no GPU; expected the output of `amd-smi metric --json`"))
    for index, entry in _entries(static, _INDEX, file, []).items():
        entries.get(index, {}).setdefault("limit", entry.get("limit"))
    report = _report(entries, node, file, problems)
    if problems:
        raise InputError(*problems)
    return [report]


def parse_amd_identities(text: str) -> dict[int, Gpu]:
    """By index, from `static`, `list`, or one after the other: only `list` has the UUID. Raises InputError."""
    return {index: _identity(index, entry) for index, entry in _all_entries(text, SOURCE).items()}


def _all_entries(text: str, file: str) -> dict[int, _GpuEntry]:
    """For a text that holds nothing but amd-smi's output. Raises InputError."""
    if not has_json(text):
        raise InputError(Problem(file, None, "it holds no JSON; run amd-smi with --json"))
    problems: list[Problem] = []
    entries = _entries(text, _ANY, file, problems)
    if problems:
        raise InputError(problems[0])
    return entries


def _entries(text: str, mark: re.Pattern[str], file: str, problems: list[Problem]) -> dict[int, _GpuEntry]:
    """If a GPU is listed several times, as with `--watch`, the last of each section is used."""
    entries: dict[int, _GpuEntry] = {}
    for document in documents(text, mark, file, problems):
        listed = document.get("gpu_data", document) if isinstance(document, dict) else document
        for entry in listed if isinstance(listed, list) else [listed]:
            if not isinstance(entry, dict) or not entry or "cpu" in entry or "core" in entry:
                continue
            index = (_first(entry, "gpu") or "").removesuffix(".0")
            if re.fullmatch(r"[0-9]{1,4}", index):
                entries.setdefault(int(index), {}).update(entry)
            else:
                message = _first(entry, "error") or "an entry has no `gpu` index"
                problems.append(Problem(file, None, f"not amd-smi's list of GPUs: {message}"))
    return dict(sorted(entries.items()))


def _report(entries: dict[int, _GpuEntry], node: str, file: str, problems: list[Problem]) -> Report:
    gpus = []
    for index, entry in entries.items():
        gpu, errors = _identity(index, entry), list[str]()
        gpu.signals = plausible(Scope.GPU, _values(entry, errors))
        problems += (Problem(file, None, f"GPU {index}: {error}") for error in dict.fromkeys(errors))
        gpus.append(gpu)
    driver = next(filter(None, (_first(entry, "driver.version") for entry in entries.values())), None)
    return Report(node, source=SOURCE, versions={"driver": driver} if driver else {}, gpus=gpus)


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


def _values(entry: _GpuEntry, errors: list[str]) -> dict[str, float | None]:
    def read(units: Units, *paths: str, blanks: tuple[int, ...] = ()) -> float | None:
        for path in paths:
            try:
                if (value := quantity(_at(entry, path), units)) is not None and value not in blanks:
                    return value
            except ValueError as error:
                errors.append(str(error))
        return None

    values = {
        signal: read(units, *paths, blanks=_BLANKS if signal in _NEVER_ZERO else ())
        for signal, (units, paths) in _FIELDS.items()
    }
    blocks = entry.get("ecc_blocks")
    for kind in ("correctable", "uncorrectable"):
        if values[f"ecc_{kind}"] is None and isinstance(blocks, dict):
            counts = (read(readings.COUNT, f"ecc_blocks.{name}.{kind}_count") for name in blocks)
            known = [count for count in counts if count is not None]
            values[f"ecc_{kind}"] = sum(known) if known else None
    # Each sensor has a limit of its own, and the edge's is lower than a sound hot spot can be.
    only_edge = values["temperature"] and not read(readings.CELSIUS, "temperature.hotspot", blanks=_BLANKS)
    values["temperature_is_hot_spot"] = float(not only_edge) if values["temperature"] else None
    limit = f"limit.slowdown_{'edge' if only_edge else 'hotspot'}_temperature"
    values["temperature_limit"] = read(readings.CELSIUS, limit, blanks=_BLANKS)
    for signal, causes in _VIOLATIONS.items():
        # Use the share of the time, as for the exporter. The status field is ACTIVE after even the briefest violation.
        shares = (read(readings.PERCENT, f"throttle.{cause}_violation_activity") for cause in causes)
        known = [share for share in shares if share is not None and 0 <= share <= 1]
        values[signal] = float(max(known) >= 0.5) if known else None
    return values
