"""Type aliases, atomic files, thread pools, linear algebra and estimator tags."""
