"""Compiles policy files into the rules that the core runs.

Each file is read as a layer (layers.py, sections.py). The layers are merged and checked (compiler.py), and each `when`
is parsed (grammar.py) and checked (conditions.py). The result is a `Policy` (rules.py).
"""
