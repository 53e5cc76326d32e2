"""The commands that work without a running controller: check, doctor, replay, policy tests, extract, demo, install."""
