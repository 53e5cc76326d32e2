"""`model.status` has the full schema of `GET /v1/nodes`, because `check` and `doctor` share it."""

from msgspec import Struct


class AnyNodeList(Struct):
    """The little that `status --json` checks, so that it works with a controller of any version."""

    nodes: list[dict[str, object]]
