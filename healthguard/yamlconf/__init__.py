"""YAML text to checked settings, with every mistake tied to its file and line."""
