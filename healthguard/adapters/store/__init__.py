"""Durable state: tables, migrations and the outbox."""
