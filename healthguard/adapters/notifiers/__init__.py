"""Adapters that deliver messages. Each service has a file, and `base` has the interface."""
