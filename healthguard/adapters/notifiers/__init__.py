"""Adapters that deliver messages, a file for each service."""
