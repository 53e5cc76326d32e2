"""Everything that talks to the outside: schedulers, sources, notifiers and the database."""
