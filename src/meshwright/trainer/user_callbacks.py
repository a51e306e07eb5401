"""`run.callbacks`. They run on rank 0, while the other ranks wait to serve any weights that they ask for."""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, SupportsFloat

import torch
from torch import Tensor

from meshwright.comm.group import ExchangeError
from meshwright.config.imports import describe_error, import_named
from meshwright.config.settings import RunSettings
from meshwright.errors import InputError
from meshwright.models.adapters import Lora, merged
from meshwright.models.export import read_whole
from meshwright.ops.device import to_device
from meshwright.parallel.assembly import Assembler
from meshwright.trainer.callback import Attempt, LoopCallback

# What rank 0 tells the others. A number above these asks for that parameter.
_STOP, _GO_ON = -2, -1


def find_callbacks(settings: RunSettings) -> dict[str, Any]:
    found = {name: import_named("run.callbacks", name, str(Path.cwd())) for name in settings.callbacks}
    for name, each in found.items():
        if not isinstance(each, type) or not callable(getattr(each, "after_step", None)):
            raise InputError(f"run.callbacks={name} must be a class with a method after_step(self, run).")
    return found


class UserCallbacks(LoopCallback):
    def __init__(self, run: Attempt) -> None:
        self._run, self._shapes = run, list(run.job.source.spec.shapes.items())
        self._assemble = Assembler(run.mesh, run.trainer.unique_pieces(run.trainer.state()["weight"]))
        self._lora = Lora.of(run.job.source.spec)
        self._callbacks = {}
        for name, make in find_callbacks(run.job.config.run).items() if run.mesh.rank == 0 else ():
            try:
                self._callbacks[name] = make()
            except Exception as error:  # It is not our code.
                raise InputError(f"The callback {name} could not be made: {describe_error(error)}.") from error

    def after_step(self, run: Attempt) -> None:
        with run.between_steps():
            if run.mesh.rank == 0:
                self._call_all(run)
                order = self._order(_STOP if run.stopped_by else _GO_ON)
            else:
                while (order := self._order(0)) > _GO_ON:
                    self._read(order)
        run.is_stopping |= order == _STOP

    def _call_all(self, run: Attempt) -> None:
        reserved = {*run.metrics, "val_loss", "val_loss_by_source", "val_perplexity", "val_time_s", "expert_tokens"}
        for name, callback in self._callbacks.items():
            view = _View(run, name, self._gather, reserved)
            try:
                callback.after_step(view)
            except ExchangeError:
                raise
            except (Exception, SystemExit) as error:
                run.errors.append(f"The callback {name} failed after step {run.step}: {describe_error(error)}.")
                run.stopped_by = name
            view.is_open = False

    def _gather(self, name: str) -> Tensor:
        number = next(number for number, (known, _) in enumerate(self._shapes) if known == name)
        return self._read(self._order(number))

    def _read(self, number: int) -> Tensor:
        return read_whole(merged(self._lora, self._assemble), *self._shapes[number])

    def _order(self, own: int) -> int:
        mesh = self._run.mesh
        return int(mesh.world.all_reduce(to_device(torch.tensor(own), mesh.device), "callbacks").wait().item())


class _View:
    """A `RunView`."""

    def __init__(self, run: Attempt, name: str, gather: Callable[[str], Tensor], reserved: set[str]) -> None:
        self._run, self._name, self._gather, self._reserved = run, name, gather, reserved
        self.step, self.steps, self.run_dir = run.step, run.job.config.train.steps, run.folder.path
        self.metrics, self.is_open = MappingProxyType(run.metrics), True

    def log(self, name: str, value: SupportsFloat) -> None:
        if not isinstance(name, str) or name in self._reserved:
            raise ValueError(f"{name!r} is one of the run's own metrics, or no name at all")
        if not math.isfinite(number := float(value)):
            raise ValueError(f"{name} is {number}, and a metric must be finite")
        self._open_run().metrics[name] = number

    def weights(self) -> Mapping[str, Tensor]:
        parts = self._run.job.source.spec.module_params | {name: (name,) for name in self._biases()}
        return _Weights(parts, self._gather_now)

    def stop(self) -> None:
        self._open_run().stopped_by = self._name

    def _gather_now(self, name: str) -> Tensor:
        self._open_run()
        return biases[name].to("cpu", copy=True) if name in (biases := self._biases()) else self._gather(name)

    def _biases(self) -> dict[str, Tensor]:
        """A model's own routing biases are the only buffers that training changes."""
        if not (routing := self._run.trainer.routing):
            return {}
        shapes = {each.params: next(iter(each.tensors.values())) for each in self._run.job.weights.arrangement.carried}
        return {name: routing.bias_of(block).view(shapes[name,]) for block, name in routing.experts.biases}

    def _open_run(self) -> Attempt:
        if not self.is_open:
            raise RuntimeError(
                f"the run has gone on since step {self.step}. To keep its weights, use dict(run.weights())"
            )
        return self._run


class _Weights(Mapping[str, Tensor]):
    def __init__(self, parts: Mapping[str, tuple[str, ...]], gather: Callable[[str], Tensor]) -> None:
        self._parts, self._gather = parts, gather

    def __getitem__(self, name: str) -> Tensor:
        parts = [self._gather(part) for part in self._parts[name]]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def __contains__(self, name: object) -> bool:
        return name in self._parts

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)
