"""Takes in what reports list: which GPUs and ports a node has, and which jobs hold the GPUs."""
