"""Setting healthguard up on a machine, and taking it off a cluster again."""
