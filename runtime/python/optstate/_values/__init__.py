"""Values that the engine has no kind for, described as pickle would describe them.

Each family of types has a codec in a file of its own. A file can name any class, so only those
known to be harmless are ever called, and a save refuses what a load would.
"""

import importlib
import pkgutil

for _file in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_file.name}")
