"""Adapters that read nodes from a scheduler and write our marks to it."""
