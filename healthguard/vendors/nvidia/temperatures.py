"""The temperature at which a GPU slows itself down, from either of the two forms in which the driver gives it.

Before Ada, the thresholds are temperatures. Since then they are margins ("T.Limit"): the GPU reports how many degrees
it is below its highest operating temperature, and each threshold is the margin at which something happens.
"""

_LOWEST_LIMIT, _HIGHEST_LIMIT = 50, 150
_USUAL_SLOWDOWN_MARGIN = -2


def absolute_limit(value: float | None) -> float | None:
    """None for a value that cannot be a limit: a margin, or the 0 of a GPU that has no such sensor."""
    return value if value is not None and _LOWEST_LIMIT <= value <= _HIGHEST_LIMIT else None


def limit_from_margin(temperature: float | None, margin: float | None, slowdown_margin: float | None) -> float | None:
    """The core temperature at which the hardware slowdown begins.

    One margin stands for the core and the memory: it is that of the one which is nearer to its limit. So the result is
    lower while the memory is the nearer one, and the memory's own limit cannot be told from it.
    """
    if temperature is None or margin is None:
        return None
    if slowdown_margin is None or abs(slowdown_margin) >= _LOWEST_LIMIT:
        slowdown_margin = _USUAL_SLOWDOWN_MARGIN
    return absolute_limit(round(temperature + margin - slowdown_margin))
