"""The old place of the catalogue, until the policy tests' runner imports the new one."""

from healthguard.catalogue import KINDS

FAULT_KINDS = frozenset(name for name, kind in KINDS.items() if kind.is_fault)
