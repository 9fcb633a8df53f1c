"""Errors, validation, storage, memory and distributed processes."""
