"""Ways to try a policy without a cluster: check, replay and the simulated fleet."""
