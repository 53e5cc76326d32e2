"""How the store fails."""

from healthguard.model.errors import UserError


class StoreError(UserError):
    """The state cannot be read or written. The text says why, and holds no SQL."""


class InUse(StoreError):
    """Another controller has the state, and so nobody needs to be paged."""
