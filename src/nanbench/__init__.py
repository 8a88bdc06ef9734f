"""Why speech models turn NaN in half precision, and what cures it.

The names in `__all__` are the whole Python interface. Every submodule is private and may change.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nanbench.bench.config.settings import Settings
    from nanbench.bench.models.ctc import CtcSystem
    from nanbench.bench.models.system import Loss
    from nanbench.diagnosis.diagnose import diagnose
    from nanbench.diagnosis.fidelity import fidelity
    from nanbench.diagnosis.headroom import headroom
    from nanbench.diagnosis.incidents import replay
    from nanbench.monitor.starting import watch
    from nanbench.monitor.watch import Watch
    from nanbench.precision.policy import autocast
    from nanbench.remedies.remedy import Remedy

__version__ = "0.2.0"
__all__ = [
    "CtcSystem",
    "Loss",
    "Remedy",
    "Settings",
    "Watch",
    "autocast",
    "diagnose",
    "fidelity",
    "headroom",
    "replay",
    "watch",
]

# Loaded on first use, so that the commands which need no torch start at once.
_HOMES = {
    "CtcSystem": "bench.models.ctc",
    "Loss": "bench.models.system",
    "Remedy": "remedies.remedy",
    "Settings": "bench.config.settings",
    "Watch": "monitor.watch",
    "autocast": "precision.policy",
    "diagnose": "diagnosis.diagnose",
    "fidelity": "diagnosis.fidelity",
    "headroom": "diagnosis.headroom",
    "replay": "diagnosis.incidents",
    "watch": "monitor.starting",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nanbench' has no attribute {name!r}")
    if _HOMES[name].startswith("bench.") and sys.version_info < (3, 12):
        raise ImportError(f"nanbench.{name} is part of the benchmark, which needs Python 3.12 or later.")
    return getattr(import_module(f"nanbench.{_HOMES[name]}"), name)
