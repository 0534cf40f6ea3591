"""The kinds of entry. Each is a file that registers itself with @kind, and follows protocol.py."""

import importlib
import pkgutil

for _file in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_file.name}")
