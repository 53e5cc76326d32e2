"""A node's way out of service and back: empty, repair, verify, return."""
