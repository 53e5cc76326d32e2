"""Turns YAML text into checked settings. Each error names its file and line."""
