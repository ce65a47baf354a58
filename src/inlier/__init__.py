"""Learn what normal looks like from normal rows alone, and classify tables with very unequal classes."""

import lazy_loader

__version__ = "0.3.0"

# `__init__.pyi` lists the exports. Each is imported on first use, since scikit-learn and Numba take a
# second to load.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
