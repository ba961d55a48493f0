"""Proximal mean-field learning (ProxLearn) in JAX."""

import lazy_loader

# The names are in __init__.pyi. Each is imported on first use, so `proxjax --help` loads no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
