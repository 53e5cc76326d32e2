"""A node's way out of service and back: empty, repair, verify, return. Start at the table in transitions.py."""
