"""Finds the NVMe controllers that are network volumes. The log that is left may no longer say so."""

from collections.abc import Iterator

from healthguard.vendors.host import Host


def volume_messages(host: Host) -> Iterator[str]:
    """For each of them, the start of the kernel messages from which `message_table.toml` learns what it is."""
    for name in host.listed("sys/class/nvme"):
        at = f"sys/class/nvme/{name}"
        if host.text(f"{at}/transport") not in ("pcie", ""):
            yield f"nvme {name}: new ctrl:"
        elif host.text(f"{at}/model") == "Amazon Elastic Block Store":
            address = host.text(f"{at}/address")
            yield f"pci {address}: [1d0f:8061] type"
            yield f"nvme {name}: pci function {address}"
