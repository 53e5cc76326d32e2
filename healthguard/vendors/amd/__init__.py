"""AMD's GPUs."""

from healthguard.vendors.amd.faults import EVENT_KINDS
from healthguard.vendors.base import Vendor


class Amd(Vendor):
    event_kinds = EVENT_KINDS
