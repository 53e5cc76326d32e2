"""Writes the core's inputs to files, for a later replay."""
