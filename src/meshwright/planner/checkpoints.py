"""How often to save."""

import math

_DAY_S = 86_400
DEVICE_MTBF_S = 54 * _DAY_S * 16_384 / 419
"""Llama 3 405B had 419 unplanned stops in 54 days on 16,384 GPUs (The Llama 3 Herd of Models, section 3.3.4)."""


def estimate_mtbf_s(devices: int, failures: int = 0, trained_s: float = 0.0) -> float:
    """The fleet's rate of failures, raised by this run's own.

    The fleet's figure weighs as much as a day of the run's history, or less if it predicts a failure sooner. A lucky
    stretch does not lower the rate below the fleet's.
    """
    fleet_s = DEVICE_MTBF_S / devices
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
