"""An example plug-in for healthguard. docs/plugins.md in healthguard's repository explains it."""
