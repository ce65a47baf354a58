"""Benchmarks of inlier against reference implementations: `python -m benchmarks --help`."""
