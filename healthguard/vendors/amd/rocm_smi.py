"""The output of `rocm-smi`: its table, and any of its `--show` options as text or with `--json`.

It has no temperature limits and no error counts. `pcie clock level` is not read, because an idle card shows fewer lanes
there. `Unique ID` is not the UUID that amd-smi gives.
"""

import re
from collections.abc import Iterator

from healthguard.model.errors import Problem
from healthguard.model.report import Gpu, Report, normal_pci
from healthguard.model.signals import Scope
from healthguard.vendors import readings
from healthguard.vendors.base import CAVEAT, Parsed
from healthguard.vendors.json_output import documents
from healthguard.vendors.readings import Units, plausible, quantity, words

SOURCE = "rocm-smi"

_Card = dict[str, str]
"""The values by key, which is in lower case and has no spaces or punctuation."""

_MARK = re.compile(r'"card[0-9]+"\s*+:\s*+\{')
_CARD = re.compile(r"card([0-9]{1,4})")
_LINE = re.compile(r"^[ \t]*+GPU\[([0-9]{1,4})\]\s*+: ([^:\n]{1,80}+): (.*)", re.MULTILINE)
_TABLE = re.compile(
    r"^[ \t]*+(?:GPU|Device) .{0,80}Temp.{0,200}PwrCap.*\n(?P<rest>(?:[ \t]*+[(=\[N].*\n){0,3}(?:[ \t]*+\d.*\n?)*+)",
    re.MULTILINE,
)
_ROW = re.compile(r"^[ \t]*+(?P<index>[0-9]{1,4}) .*", re.MULTILINE)
_TEMPERATURE = re.compile(r" (\d{1,3}\.\d)[^\w\s]{0,2}_?c ", re.IGNORECASE)
_POWER = re.compile(r"(?:c|N/A) ++(\d{1,4}\.\d++)W .*Mhz", re.IGNORECASE)
_END = re.compile(r" (?:(\d{1,4}\.\d++)W|N/A|Unsupported) ++\S++ ++(?:(\d{1,3})%|N/A|Unsupported)\s*+$")
_ASLEEP = "in a low-power state"
_BYTES: Units = {"": 1}
_HOT_SPOT = ("Temperature (Sensor junction) (C)", "temperature_hotspot (C)")

# For each signal, the first key that has a value is used. Those with an underscore come from `--showmetrics`.
_FIELDS: dict[str, tuple[Units, tuple[str, ...]]] = {
    "util": (readings.PERCENT, ("GPU use (%)", "Current GPU use", "average_gfx_activity (%)")),
    "dram_active": (readings.PERCENT, ("GPU Memory Read/Write Activity (%)", "average_umc_activity (%)")),
    "memory_used": (_BYTES, ("VRAM Total Used Memory (B)",)),
    "memory_total": (_BYTES, ("VRAM Total Memory (B)",)),
    "temperature": (
        readings.CELSIUS,
        (*_HOT_SPOT, "Temperature (Sensor edge) (C)", "temperature_edge (C)", "Temperature (Sensor #1) (C)"),
    ),
    "memory_temperature": (
        readings.CELSIUS,
        ("Temperature (Sensor memory) (C)", "Temperature (Sensor mem) (C)", "temperature_mem (C)"),
    ),
    "power": (
        readings.WATTS,
        (
            "Current Socket Graphics Package Power (W)",
            "Average Graphics Package Power (W)",
            "current_socket_power (W)",
            "average_socket_power (W)",
        ),
    ),
    "power_limit": (readings.WATTS, ("Max Graphics Package Power (W)",)),
    "sm_clock": (readings.MEGAHERTZ, ("sclk clock speed:", "current_gfxclk (MHz)")),
    "pcie_replays": (readings.COUNT, ("PCIe Replay Count", "pcie_replay_count_acc (Count)")),
}
_NEVER_ZERO = {"temperature", "memory_temperature", "power", "power_limit"}


def parse_rocm_smi(text: str, node: str, file: str) -> Parsed:
    """The documents of several calls add up, and the last value of a key is used."""
    problems: list[Problem] = []
    cards: dict[int, _Card] = {}
    system: _Card = {}
    for index, values in _in_text(text):
        cards.setdefault(index, {}).update(_card(values))
    for document in documents(text, _MARK, file, problems):
        for name, values in document.items() if isinstance(document, dict) else ():
            if found := _CARD.fullmatch(name):
                cards.setdefault(int(found[1]), {}).update(_card(values))
            elif name == "system":
                system |= _card(values)
    gpus = [_gpu(index, card, file, problems) for index, card in sorted(cards.items())]
    notes = {}
    if any(gpu.signals for gpu in gpus) and (blank := [f"card{gpu.index}" for gpu in gpus if not gpu.signals]):
        if _ASLEEP in text:
            notes[CAVEAT] = f"No reading from {', '.join(blank[:20])}. rocm-smi says that a GPU is {_ASLEEP}."
        else:
            problems += (Problem(file, None, f"{name} has no reading; it is asleep or hung") for name in blank)
    if "Concise Info" in text and not gpus:
        problems.append(Problem(file, None, "rocm-smi's table lists no GPU"))
    versions = {"driver": driver} if (driver := _first(system, "Driver version")) else {}
    return Parsed([Report(node, source=SOURCE, versions=versions, gpus=gpus, notes=notes)] if gpus else [], problems)


def _in_text(text: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each card's values under their names in the JSON. The table's columns vary, so a cell is known by its unit."""
    for table in _TABLE.finditer(text):
        sensor = "junction" if "junction" in table[0].lower() else "edge"
        for row in _ROW.finditer(table["rest"]):
            line, values = row[0][:500], {}
            if found := _TEMPERATURE.search(line):
                values[f"Temperature (Sensor {sensor}) (C)"] = found[1]
            if found := _POWER.search(line):
                values["Average Graphics Package Power (W)"] = found[1]
            if found := _END.search(line):
                values |= {"Max Graphics Package Power (W)": found[1] or "", "GPU use (%)": found[2] or ""}
            yield int(row["index"]), values
    for found in _LINE.finditer(text):
        yield int(found[1]), {found[2]: found[3].strip()}


def _key(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _card(values: object) -> _Card:
    return {_key(name): str(value) for name, value in values.items()} if isinstance(values, dict) else {}


def _first(card: _Card, *names: str) -> str | None:
    return next(filter(None, (words(card.get(_key(name))) for name in names)), None)


def _gpu(index: int, card: _Card, file: str, problems: list[Problem]) -> Gpu:
    gpu = Gpu(
        index=index,
        pci=normal_pci(_first(card, "PCI Bus") or ""),
        model=_first(card, "Card Series", "Device Name"),
        serial=serial if (serial := _first(card, "Serial Number") or "").strip("0x") else None,
        vbios=_first(card, "VBIOS version"),
    )
    for signal, (units, names) in _FIELDS.items():
        for name in names:
            try:
                value = quantity(card.get(_key(name), "").strip("()"), units)
            except ValueError as error:
                problems.append(Problem(file, None, f"card{index}, {name}: {error}"))
                continue
            if (value or signal not in _NEVER_ZERO) and (found := plausible(Scope.GPU, {signal: value})):
                gpu.signals |= found
                if signal == "temperature":
                    gpu.signals["temperature_is_hot_spot"] = float(name in _HOT_SPOT)
                break
    return gpu
