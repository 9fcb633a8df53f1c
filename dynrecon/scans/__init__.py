"""The scan, its geometry and its exposure, in the user's units."""
