"""`healthguard explain`: why a node is out or is not, and what returns it to service."""
