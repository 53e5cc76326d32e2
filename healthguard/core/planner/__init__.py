"""Findings, cluster state and limits to intents."""
