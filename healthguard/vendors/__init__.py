"""The GPU vendors. Each has a folder here, and one `Vendor` object in this list."""

from healthguard.vendors.amd import Amd
from healthguard.vendors.base import Vendor
from healthguard.vendors.nvidia import Nvidia

VENDORS: tuple[Vendor, ...] = (Nvidia(), Amd())
