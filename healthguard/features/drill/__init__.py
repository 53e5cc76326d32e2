"""`healthguard drill`: sends a test of each rule through its real routes."""
