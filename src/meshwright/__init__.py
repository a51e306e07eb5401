"""Train language models split five ways, with exactly the result of one process.

The names in `__all__` are the public interface. Everything else is private.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from meshwright.api import ExportResult, TrainResult, export, plan, train
    from meshwright.config.settings import RunConfig
    from meshwright.errors import InputError, RunError
    from meshwright.extending import Callback, RunView, attention
    from meshwright.planner.result import AxisPlan, LayoutPlan, PlanResult

__all__ = [
    "AxisPlan",
    "Callback",
    "ExportResult",
    "InputError",
    "LayoutPlan",
    "PlanResult",
    "RunConfig",
    "RunError",
    "RunView",
    "TrainResult",
    "attention",
    "export",
    "plan",
    "train",
]
_HOMES = ("errors", "extending", "config.settings", "planner.result", "api")


def __getattr__(name: str) -> object:
    """The names load on first use, so that the command line is ready for Ctrl-C before it imports anything slow."""
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := importlib.import_module(f"meshwright.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module 'meshwright' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
