"""`healthguard job`: one job's nodes, GPUs and ports, and which of them is slow or has errors."""
