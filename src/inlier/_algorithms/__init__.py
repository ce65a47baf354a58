"""Neighbor search, kernels, solvers and clustering, on validated arrays."""
