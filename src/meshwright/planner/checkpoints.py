"""How often to save, to storage and to memory, and the goodput that follows."""

import math
from typing import NamedTuple

from meshwright.config.settings import CheckpointSettings
from meshwright.config.units import parse_duration

_DAY_S = 86_400
DEVICE_MTBF_S = 54 * _DAY_S * 16_384 / 419
"""Llama 3 405B had 419 unplanned stops in 54 days on 16,384 GPUs (The Llama 3 Herd of Models, section 3.3.4)."""
BEYOND_MEMORY = 0.25
"""The share of failures, assumed, that the tier in memory does not survive: both copies' nodes, or the whole job."""
RESTART_S = 120.0
# Assumed where checkpoint.cost is left out. A run measures its own.
_HOST_COPY_BYTES_PER_S, _RANK_WRITE_BYTES_PER_S, _STORAGE_BYTES_PER_S = 25e9, 250e6, 200e9
# Eight ranks on a host's 100 Gb/s.
_RANK_NETWORK_BYTES_PER_S = 1.5e9
_SLOWDOWN_WHILE_FLUSHING = 0.1
_WORTH_THE_MEMORY = 0.0025


def estimate_mtbf_s(devices: int, failures: int = 0, trained_s: float = 0.0, share: float = 1.0) -> float:
    """That share of the fleet's rate of failures, raised by this run's own.

    The fleet's figure weighs as much as a day of the run's history, or less if it predicts a failure sooner. A lucky
    stretch does not lower the rate below the fleet's.
    """
    fleet_s = DEVICE_MTBF_S / devices / share
    weight_s = min(fleet_s, _DAY_S)
    return min(fleet_s, (weight_s + trained_s) / (weight_s / fleet_s + failures))


def checkpoint_interval_s(cost_s: float, mtbf_s: float, flush_s: float = 0.0) -> float:
    """Young's rule, which balances time spent saving against work lost, but no faster than storage takes a save."""
    return max(math.sqrt(2 * cost_s * mtbf_s), flush_s)


def goodput(interval_s: float, cost_s: float, mtbf_s: float, recovery_s: float) -> float:
    """The share of wall time that goes into steps that are kept, when failures strike at random (Daly, 2006).

    `recovery_s` is what a failure costs beside the interrupted interval.
    """
    exponent = (interval_s + cost_s) / mtbf_s
    return interval_s / mtbf_s * math.exp(-exponent - recovery_s / mtbf_s) / -math.expm1(-exponent)


def job_mtbf_s(
    settings: CheckpointSettings, devices: int, failures: int = 0, trained_s: float = 0.0, share: float = 1.0
) -> float:
    """As given, or else estimated."""
    return parse_duration(settings.mtbf) if settings.mtbf else estimate_mtbf_s(devices, failures, trained_s, share)


class SaveTier(NamedTuple):
    interval_s: float
    cost_s: float
    """Of one save, to training."""


class Saving(NamedTuple):
    """How a job saves, and the goodput that it can expect."""

    storage: SaveTier | None
    memory: SaveTier
    uses_memory: bool
    goodput_with_memory: float
    goodput_without_memory: float
    losses: dict[str, float]
    """The shares of wall time that are lost, to first order, by cause."""

    @property
    def goodput(self) -> float:
        return self.goodput_with_memory if self.uses_memory else self.goodput_without_memory


def plan_saving(
    settings: CheckpointSettings, state_bytes: int, devices: int, mtbf_s: float, step_s: float, training_s: float
) -> Saving:
    copy_s = state_bytes / devices / _HOST_COPY_BYTES_PER_S
    flush_s = state_bytes / min(devices * _RANK_WRITE_BYTES_PER_S, _STORAGE_BYTES_PER_S)
    cost_s = copy_s + _SLOWDOWN_WHILE_FLUSHING * flush_s
    if settings.cost:
        cost_s, flush_s = parse_duration(settings.cost), 0.0

    def storage_for(mtbf_s: float) -> SaveTier | None:
        return None if settings.every == "never" else _tier(settings.every, cost_s, flush_s, mtbf_s, step_s)

    def kept(tier: SaveTier | None, mtbf_s: float, reading_s: float) -> float:
        return goodput(*(tier or (training_s, 0.0)), mtbf_s, RESTART_S + reading_s * bool(tier))

    sending_s = state_bytes / devices / _RANK_NETWORK_BYTES_PER_S
    every: int | str = 1 if settings.memory is True else "auto"
    memory = _tier(every, copy_s + _SLOWDOWN_WHILE_FLUSHING * sending_s, sending_s, mtbf_s, step_s)
    alone, behind = storage_for(mtbf_s), storage_for(mtbf_s if settings.mtbf else mtbf_s / BEYOND_MEMORY)
    without = kept(alone, mtbf_s, flush_s)
    both = kept(memory, mtbf_s / (1 - BEYOND_MEMORY), sending_s) * kept(behind, mtbf_s / BEYOND_MEMORY, flush_s)
    pays = settings.memory == "auto" and alone is not None and both - without >= _WORTH_THE_MEMORY
    uses_memory = settings.memory is True or pays
    storage, share = (behind, BEYOND_MEMORY) if uses_memory else (alone, 1.0)
    interval_s, stored_cost_s = storage or (training_s, 0.0)
    losses = {
        "restarts": (RESTART_S + share * flush_s + (1 - share) * sending_s) / mtbf_s,
        "saves to storage": stored_cost_s / interval_s,
        "saves to memory": memory.cost_s / memory.interval_s * uses_memory,
        "redone steps": (share * interval_s + (1 - share) * memory.interval_s) / 2 / mtbf_s,
    }
    return Saving(storage, memory, uses_memory, both, without, losses)


def _tier(every: int | str, cost_s: float, flush_s: float, mtbf_s: float, step_s: float) -> SaveTier:
    if isinstance(every, int):
        return SaveTier(every * step_s, max(cost_s, flush_s - every * step_s))
    if every == "auto":
        return SaveTier(max(step_s, checkpoint_interval_s(cost_s, mtbf_s, flush_s)), cost_s)
    return SaveTier(max(step_s, flush_s, parse_duration(every)), cost_s)
