"""healthguard keeps work off sick GPUs.

The command line, the file formats and the HTTP API are the interface. Plug-ins import `healthguard.api`. Every other
Python name is internal. This module imports nothing, so that the agent and `--help` start at once.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
