"""Text to reports: kernel logs and exporter scrapes."""
