"""The old place of these names, until the fuzz targets import the new one."""

from healthguard.vendors.nvidia.smi import parse_nvidia_smi, why_unreadable

__all__ = ["parse_nvidia_smi", "why_unreadable"]
