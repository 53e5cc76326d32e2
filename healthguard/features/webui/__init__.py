"""The web UI: its files, the fleet map and the plots."""
