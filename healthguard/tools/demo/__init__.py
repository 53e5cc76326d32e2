"""`demo`: the real controller over a simulated fleet."""
