"""Unit tests for policies: `healthguard policy test`."""
