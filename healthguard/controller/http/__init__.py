"""The controller's HTTP server: authentication, reports, commands and metrics. Features add their own routes."""
