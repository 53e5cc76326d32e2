"""GPU-hours by team."""
