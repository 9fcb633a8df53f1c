"""Coordinate networks, as torch modules that are independent of CT."""
