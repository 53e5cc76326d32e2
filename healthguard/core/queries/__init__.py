"""The only way to read the core. `Core.queries` is a `Queries`; `values` has the types that it returns."""

from healthguard.core.queries.general import Queries

__all__ = ["Queries"]
