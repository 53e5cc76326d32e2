"""What all commands share: their common options, the client that asks a controller, and printing."""
