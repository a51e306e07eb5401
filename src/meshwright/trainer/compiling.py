"""Whether a run compiles its fused functions. It changes the last bits, so a resumed run repeats what it did before."""

import os
import shutil
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from meshwright.cluster.hardware import DeviceType
from meshwright.config.settings import TrainSettings
from meshwright.planner.request import LEAST_COMPILED_PARAMETERS, usually_compiles
from meshwright.spec.model import ModelSpec
from meshwright.watch.finding import Severity

Decide = Callable[[Callable[[], Any]], Any]
"""Gives every process of the job the leader's answer, which travels as JSON."""


class Compiling(NamedTuple):
    settings: dict[str, bool]
    """`compile` and `one_pass_update`, resolved."""
    severity: Severity
    message: str


def decide_compiling(
    train: TrainSettings, model: ModelSpec, device_type: DeviceType, earlier: Mapping[str, Any], decide: Decide
) -> Compiling:
    """`earlier` is the settings of the checkpoint, or of a run that has finished without one."""
    if earlier and earlier["run"]["device"] != device_type:
        earlier = {}
    if train.compile != "auto":
        wanted, reason = train.compile, "as set"
    elif earlier:
        # Before the setting existed, CUDA runs compiled and CPU runs did not.
        wanted, reason = earlier["train"].get("compile", device_type == "cuda"), "as earlier in this run"
    else:
        wanted = usually_compiles(model, device_type)
        size = f"{'at least' if wanted else 'under'} {LEAST_COMPILED_PARAMETERS:,} parameters"
        reason = "as on every GPU" if device_type == "cuda" else f"as for any model of {size}"
    missing = _missing_compiler(device_type) if wanted else None
    compiles = decide(lambda: wanted and not missing)

    # Uncompiled, it is many passes, and slower than torch's own kernel.
    one_pass = decide(lambda: compiles and earlier.get("train", {}).get("one_pass_update", True))
    if train.one_pass_update is not None:
        one_pass = train.one_pass_update
    settings = {"compile": compiles, "one_pass_update": one_pass}
    if missing:
        return Compiling(settings, "warning", f"There is no {missing}, so the run goes on uncompiled, and slower.")
    wait = " Compiling can take a minute or two." if compiles else ""
    return Compiling(settings, "info", f"train.compile={str(compiles).lower()}, {reason}.{wait}")


def _missing_compiler(device_type: DeviceType) -> str | None:
    """Inductor builds CPU kernels with a C++ compiler, and Triton its launchers with a C compiler."""
    language, variable, usual = ("C", "CC", "gcc") if device_type == "cuda" else ("C++", "CXX", "g++")
    program = os.environ.get(variable, "clang++" if sys.platform == "darwin" else usual)
    return None if shutil.which(program) else f"{language} compiler ({program} was not found; {variable} names another)"
