"""Reports, rules and time to findings."""
