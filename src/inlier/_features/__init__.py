"""Feature extractors, which convert an input type to rows of numbers."""
