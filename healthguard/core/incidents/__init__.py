"""Findings to incidents and messages."""
