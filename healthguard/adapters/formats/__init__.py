"""Parsers that turn text into reports: kernel logs, exporters' scrapes and JSON. They do no I/O."""
