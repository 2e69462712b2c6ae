"""Image classifiers of any size from one scaling table.

The public names are listed in `__init__.pyi`. Each loads on first use, so importing the package
does not import TensorFlow.
"""

import lazy_loader

__version__ = "0.11.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
