"""The nodes, GPUs, ports and jobs that the core knows."""
