"""Groups findings into incidents, and decides which messages each notifier gets. Start at manager.py."""
