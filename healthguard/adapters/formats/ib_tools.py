"""The output of `ibstat` and `ibstatus`, for InfiniBand and RoCE ports."""

from healthguard.vendors.base import SavedFormat

FORMATS: tuple[SavedFormat, ...] = ()
