"""NVIDIA's GPUs."""

from healthguard.vendors.base import Vendor
from healthguard.vendors.nvidia.faults import EVENT_KINDS


class Nvidia(Vendor):
    event_kinds = EVENT_KINDS
