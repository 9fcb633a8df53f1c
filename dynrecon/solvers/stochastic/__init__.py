"""Stochastic gradient solvers."""
