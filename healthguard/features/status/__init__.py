"""`healthguard status`: the state of each node, and of the controller."""
