"""Turns findings into node plans, within the disruption budget, and node plans into writes."""
