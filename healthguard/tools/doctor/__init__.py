"""`doctor`: what stands between a configuration and a fleet that is really guarded. It changes nothing."""
