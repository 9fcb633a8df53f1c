"""Measurements on a result, in the user's units: strain, error bars, tracks and the curves of regions."""
