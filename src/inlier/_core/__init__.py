"""Numba-compiled loops. Python callers use `compute`; compiled loops may also use `compiler` and `simd`.

All pairwise loops share one register-blocked micro-kernel (`tiles`): four queries against a tile of 64 rows.
Results are reduced in registers, so the distance matrix is not materialized.

Invariants:

- Each query's operations have a fixed order, so results are bitwise independent of batching and threads.
- Compiled code has no bounds checks. Each loop has one Python caller that validates shapes and indices.
- Outer loops run in Python over short slices, so that KeyboardInterrupt is handled promptly.
"""
