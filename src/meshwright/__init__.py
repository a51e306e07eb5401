"""Train language models split four ways, with exactly the result of one process.

The names in `__all__` are the public interface. Everything else is private.
"""

from meshwright.api import TrainResult, train
from meshwright.errors import InputError, RunError
from meshwright.spec.settings import RunConfig

__all__ = ["InputError", "RunConfig", "RunError", "TrainResult", "train"]
