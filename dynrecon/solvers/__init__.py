"""The solve loop, the `Solver` base class, checkpoints and the optimisation algorithms."""
