"""Adapters that fetch reports."""
