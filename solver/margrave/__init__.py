"""Fast, exact kernel SVMs. The public names are listed in `__init__.pyi`, and imported on first use."""

import lazy_loader

from margrave.pickle_migration import install_migration_finder

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
install_migration_finder()
