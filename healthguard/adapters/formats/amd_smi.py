"""The old place of these names, until the fuzz targets import the new one."""

from healthguard.vendors.amd.smi import parse_amd_identities, parse_amd_smi

__all__ = ["parse_amd_identities", "parse_amd_smi"]
