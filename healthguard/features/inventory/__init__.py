"""`healthguard inventory`: each node's GPUs, ports and versions."""
