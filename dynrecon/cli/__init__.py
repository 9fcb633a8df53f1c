"""The `dynrecon` command."""
