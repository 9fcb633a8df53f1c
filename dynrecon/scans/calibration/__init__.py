"""Estimation of a scan's geometry from its projections."""
