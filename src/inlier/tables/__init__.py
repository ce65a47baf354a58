"""Fit, evaluate and apply models on users' tables: what the command line does, for use from Python."""

import lazy_loader

# Reading a file needs no estimator, and scoring a data frame no file reader, so the exports that
# `__init__.pyi` lists are imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
