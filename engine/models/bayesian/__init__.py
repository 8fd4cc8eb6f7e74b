"""Bayesian matrix factorisation, shared by `matchbox` and `hybrid`."""
