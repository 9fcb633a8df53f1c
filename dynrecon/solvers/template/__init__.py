"""The solver of `Template`: stochastic steps on voxels and a spline motion, from coarse to fine."""
