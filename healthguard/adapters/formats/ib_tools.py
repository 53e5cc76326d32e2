"""The output of `ibstat` and `ibstatus`, for InfiniBand and RoCE ports.

Fields are found by their names, because pastes lose indentation and line ends.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from healthguard.model.errors import Problem
from healthguard.model.report import Port, Report
from healthguard.model.signals import Scope
from healthguard.model.text import one_line
from healthguard.vendors.base import AS_DESIGNED, CAVEAT, Parsed, SavedFormat
from healthguard.vendors.readings import plausible

SOURCE = "ibstat"
FORMATS = (SavedFormat("`ibstat` or `ibstatus`", "", f"{__name__}:parse_ports"),)

_QUOTED = r"""['"\u2018\u2019](?P<{}>[\w.:-]{{1,64}})['"\u2018\u2019]"""
_MARKS = [re.compile(rf"{word}:? *{_QUOTED.format('name')}") for word in ("CA", "ca", "device", "DEVICE")]
"""One pattern for each word, since that is many times faster in a long log."""
_FIELD = re.compile(
    rf"\b(?:CA:? *{_QUOTED.format('adapter')}"
    rf"|Infiniband device *{_QUOTED.format('device')} *port *(?P<device_port>\d{{1,3}})"
    r"|Port *(?P<port>\d{1,3}):"
    r"|(?P<key>CA type|Number of ports|Firmware version|Physical state|phys.state|State|Rate|Link.layer):"
    r"[ \t]*+(?:\d: *+)?(?P<value>[\w.]{1,64})"
    r"|(?P<failure>ibpanic: .{0,200}))",
    re.IGNORECASE | re.ASCII,
)
_UP = {"active": 1, "active_defer": 1, "down": 0, "init": 0, "initializing": 0, "armed": 0}


@dataclass
class _Section:
    name: str
    position: int
    fields: dict[str, str] = field(default_factory=dict)
    adapter: "_Section | None" = None


def parse_ports(text: str, node: str, file: str) -> Parsed:
    """If a port is listed twice, as by both tools, the later state is judged."""
    if "ibpanic" not in text and not any(mark.search(text) for mark in _MARKS):
        return Parsed([])
    causes: dict[str, int] = {}
    ports: dict[str, Port] = {}
    states: dict[str, str] = {}
    for section in _port_sections(text, causes):
        port, earlier = _port(section), ports.get(section.name)
        if "up" not in port.signals:
            causes.setdefault(f"the state of port {port.name} is cut off or unknown", section.position)
            continue
        if earlier:
            port.model, port.firmware = port.model or earlier.model, port.firmware or earlier.firmware
            if port.signals["up"] and not earlier.signals["up"]:
                cause = f"port {port.name} is up here, and down above; give each node and time its own file"
                causes.setdefault(cause, section.position)
        ports[port.name] = port
        states[port.name] = section.fields["state"].lower()
    report = Report(node, source=SOURCE, ports=list(ports.values()))
    waiting = [name for name, port in ports.items() if not port.signals["up"] and states[name] != "down"]
    caveats = list(_slow_ports(list(ports.values())))
    if waiting:
        caveats.append(f"Some ports have a link, but no subnet manager has made them active: {', '.join(waiting)}.")
    if caveats:
        report.notes[CAVEAT] = one_line(" ".join(caveats))
    wanted = [replace(port, signals={"up": 1}) for port in _should_be_up(list(ports.values()), waiting)]
    design = Report(node, source=SOURCE + AS_DESIGNED, ports=wanted)
    problems = [Problem(file, text.count("\n", 0, at) + 1, cause) for cause, at in list(causes.items())[:20]]
    return Parsed([one for one in (report, design) if one.ports], problems)


def _should_be_up(ports: list[Port], waiting: list[str]) -> list[Port]:
    """Beside a port that works, one that is not up is often a spare one."""
    up = [port for port in ports if port.signals["up"]]
    if any(port.link_layer != "ethernet" for port in up):
        return []
    fabric = [port for port in ports if port.link_layer != "ethernet"] or ports
    return [port for port in ports if port.name in waiting] or ([] if up else fabric)


def _slow_ports(ports: list[Port]) -> Iterator[str]:
    """The core compares the ports of one model, and `ibstatus` names no model."""
    for layer in ("infiniband", "ethernet"):
        speeds = {port.name: port.signals.get("speed") for port in ports if not port.model and port.link_layer == layer}
        best = max(filter(None, speeds.values()), default=0)
        if slow := [f"{name} has {speed:g}" for name, speed in speeds.items() if speed and speed < best]:
            yield f"Other ports have {best:g} Gb/s, but {', '.join(slow)}. `ibstat` shows whether they are one model."


def _port_sections(text: str, causes: dict[str, int]) -> list[_Section]:
    """Adds to `causes` what cannot be read, each with its position."""
    adapters: list[tuple[_Section, list[_Section]]] = []
    ports: list[_Section] = []
    adapter = current = None

    def open_port(name: str, position: int) -> _Section:
        ports.append(_Section(name, position, adapter=adapter))
        if adapter:
            adapters[-1][1].append(ports[-1])
        return ports[-1]

    for found in _FIELD.finditer(text):
        if found["failure"]:
            causes.setdefault(f"ibstat failed: {one_line(found['failure'])}", found.start())
        elif found["adapter"]:
            adapter = current = _Section(found["adapter"], found.start())
            adapters.append((adapter, []))
        elif found["device"]:
            adapter = None
            current = open_port(f"{found['device']}/{int(found['device_port'])}", found.start())
        elif found["port"] and adapter:
            current = open_port(f"{adapter.name}/{int(found['port'])}", found.start())
        elif found["key"] and current:
            key, value = found["key"].lower().replace("_", " "), found["value"]
            # `grep` may have dropped the line that numbers the port.
            if adapter and key == "state" and value.lower() in _UP and (current is adapter or key in current.fields):
                current = open_port(f"{adapter.name}/{len(adapters[-1][1]) + 1}", found.start())
            current.fields.setdefault(key, value)
    for adapter, own in adapters:
        count = adapter.fields.get("number of ports", "1")
        if count.isdigit() and len(own) < int(count):
            causes.setdefault(f"a port of {adapter.name} is cut off", adapter.position)
    return ports


def _port(section: _Section) -> Port:
    fields, adapter = section.fields, section.adapter.fields if section.adapter else {}
    up, rate = _UP.get(fields.get("state", "").lower()), fields.get("rate", "")
    layer = fields.get("link layer", "").lower()
    # A port that is down shows a false rate. A rate in the last line of a paste may have lost digits.
    speed = float(rate) if up and layer and re.fullmatch(r"\d+(?:\.\d+)?", rate) else None
    return Port(
        section.name,
        plausible(Scope.PORT, {"up": up, "speed": speed or None}),
        adapter.get("ca type"),
        layer if layer in ("infiniband", "ethernet") else None,
        adapter.get("firmware version"),
    )
