"""Dynamic CT: reconstruct an object that moves while it is scanned, and its motion.

The public names are listed in `__init__.pyi` and imported on first use, so that importing the package loads no torch.
"""

import lazy_loader

__version__ = "0.2.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
