"""`healthguard usage`: GPU-hours by team, and tickets about teams that are at their quota."""
