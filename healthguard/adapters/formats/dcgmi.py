"""The old place of these names, until the fuzz targets import the new one."""

from healthguard.vendors.nvidia.dcgmi import judge_diagnostic

__all__ = ["judge_diagnostic"]
