"""The controller's HTTP server: authentication, reports, metrics and the web UI."""
