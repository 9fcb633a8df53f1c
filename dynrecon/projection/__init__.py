"""Rays, line integrals along them, and the direct reconstructions that invert those integrals."""
