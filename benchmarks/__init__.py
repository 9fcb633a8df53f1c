"""Measurements of dynrecon, made through its public names. Run each as `python -m benchmarks.NAME`."""
