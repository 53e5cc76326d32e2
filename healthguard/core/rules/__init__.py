"""Judges the fleet by the policy's rules, and keeps the findings that result. Start reading at engine.py."""
