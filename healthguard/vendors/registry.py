"""The list of GPU vendors. Code outside `healthguard.vendors` loops over it instead of naming a vendor."""

from healthguard.vendors.amd.vendor import Amd
from healthguard.vendors.base import Vendor
from healthguard.vendors.nvidia.vendor import Nvidia

VENDORS: tuple[Vendor, ...] = (Nvidia(), Amd())
"""The first is the default: it gets the input that no other vendor recognises, and its GPUs are listed first."""
