"""The fit of a feature grid and its motion to whole views, from coarse to fine."""
