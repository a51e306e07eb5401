"""Train language models split four ways, with exactly the result of one process.

The names in `__all__` are the public interface. Everything else is private.
"""

from meshwright.api import ExportResult, TrainResult, export, train
from meshwright.errors import InputError, RunError
from meshwright.spec.settings import RunConfig

__all__ = ["ExportResult", "InputError", "RunConfig", "RunError", "TrainResult", "export", "train"]
