"""The inventory as tables, and as CSV."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import asdict

from healthguard.features.inventory.schema import Inventory, InventoryNode
from healthguard.model.text import utc
from healthguard.terminal.printing import print_csv, print_table

COLUMNS = (
    *("node", "kind", "index", "name", "uuid", "pci", "model", "serial", "vbios", "link_layer", "state", "since"),
    *("replaced_by_uuid", "replaced_by_serial", "driver", "versions", "gpu_count", "mismatch"),
)


def _versions(node: InventoryNode) -> str:
    return ", ".join(f"{name} {value}" for name, value in sorted(node.versions.items()) if name != "driver")


def _mismatches(node: InventoryNode) -> list[str]:
    return [
        f"{scheduler} offers {offer.gpus or 0}, and the node has {offer.expected}"
        for scheduler, offer in node.schedulers.items()
        if offer.differs
    ]


def _devices(node: InventoryNode) -> Iterator[dict[str, object]]:
    for kind, devices in (("gpu", node.gpus), ("port", node.ports)):
        for device in devices:
            state = "present" if device.missing_since is None else "missing"
            yield asdict(device) | {"kind": kind, "state": state, "since": utc(device.missing_since)}
    for replacement in node.replacements:
        new = {"replaced_by_uuid": replacement.new.uuid, "replaced_by_serial": replacement.new.serial}
        yield asdict(replacement.old) | new | {"kind": "gpu", "state": "replaced", "since": utc(replacement.time)}


def _csv_rows(node: InventoryNode) -> Iterator[Iterator[object]]:
    common = {
        "node": node.node,
        "driver": node.versions.get("driver"),
        "versions": _versions(node),
        "gpu_count": node.gpu_count,
        "mismatch": ". ".join(_mismatches(node)),
    }
    return (map((device | common).get, COLUMNS) for device in list(_devices(node)) or [{"kind": "node"}])


def print_inventory_csv(inventory: Inventory) -> None:
    print_csv(COLUMNS, (row for node in inventory.nodes for row in _csv_rows(node)))


def print_inventory(inventory: Inventory) -> None:
    if not inventory.nodes:
        print("No node is known yet.")
        return
    nodes: list[list[object]] = []
    devices = []
    for node in inventory.nodes:
        models = Counter(gpu.model or "unknown model" for gpu in node.gpus if gpu.missing_since is None)
        missing = sum(device.missing_since is not None for devices in (node.gpus, node.ports) for device in devices)
        remarks = ([f"{missing} missing"] if missing else []) + _mismatches(node)
        gpus = ", ".join(f"{count} x {model}" for model, count in models.items())
        ports = sum(port.missing_since is None for port in node.ports)
        nodes.append([node.node, gpus, ports, node.versions.get("driver", ""), _versions(node), "; ".join(remarks)])
        for device in _devices(node):
            index = device.get("index")
            name = f"port {device['name']}" if "name" in device else f"GPU {'' if index is None else index}"
            state = " ".join(str(device[key]) for key in ("state", "since") if device[key])
            new = " ".join(str(device[key]) for key in ("replaced_by_uuid", "replaced_by_serial") if device.get(key))
            cells = (device.get(key) or "" for key in ("model", "serial", "uuid", "pci", "vbios"))
            devices.append([node.node, name, *cells, f"{state} by {new}" if new else state])
    print_table(("node", "gpus", "ports", "driver", "versions", "remarks"), nodes)
    if devices:
        print()
        print_table(("node", "part", "model", "serial", "uuid", "address", "vbios", "state"), devices)
