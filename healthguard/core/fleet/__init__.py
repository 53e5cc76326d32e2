"""What the core knows about nodes, GPUs, ports and jobs: their stored records, and the values of their signals.

Only this package changes a `NodeRecord`. It does not import the rules, which judge what it holds.
"""
