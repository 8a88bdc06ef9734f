"""A file for each kind of failure. Observations go in, and failures come out."""

import pkgutil
from importlib import import_module

from nanbench.detectors.detector import Detector

for _file in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_file.name}")

DETECTORS = sorted(Detector.__subclasses__(), key=lambda kind: kind.__module__)
