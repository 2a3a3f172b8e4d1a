"""Margrave's HTTP service. `create_app` is imported on first use, so that `margrave serve --help` is fast."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
