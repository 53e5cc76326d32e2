"""Kubernetes as a scheduler: nodes are watched, and marked with a taint, a cordon, a condition and Events."""
