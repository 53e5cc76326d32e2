"""TLS, authentication, authorization and the log of refused requests."""
