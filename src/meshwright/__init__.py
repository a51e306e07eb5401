"""Train language models split four ways, with exactly the result of one process.

The names in `__all__` are the public interface. Everything else is private.
"""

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
