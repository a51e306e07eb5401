"""Rotary positions as a config.json describes them."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from meshwright.errors import InputError
from meshwright.models.config_keys import ConfigKeys


@dataclass(frozen=True)
class Rope:
    """The frequencies of a kind other than `default` are slowed down by `factor`: all of them, or the low ones."""

    theta: float = 10_000.0
    kind: Literal["default", "linear", "llama3", "yarn", "longrope"] = "default"
    factor: float = 1.0
    original_positions: int = 0
    turns: tuple[float, float] = (0.0, 0.0)
    """Over the original positions. A frequency with fewer than the first is slowed, and one with more than the second
    is not."""
    whole_channels: bool = True
    """Whether YaRN's ramp between the two begins and ends at a channel."""
    divisors: tuple[tuple[float, ...], tuple[float, ...]] = ((), ())
    """LongRoPE's for each frequency: up to the original positions, and in longer sequences."""
    amplitude: float = 1.0
    """Of the cosines and sines."""
    fraction: float = 1.0
    """Of each head's channels, the share that turns."""


def read_rope(keys: ConfigKeys, max_positions: int, may_be_partial: bool = False) -> Rope:
    """transformers rotates whole heads in most families, whatever `partial_rotary_factor` says."""
    old, new = keys.table("rope_scaling"), keys.table("rope_parameters")
    if old and new and _scaling(old) != _scaling(new):
        raise InputError(f"{keys.origin}: rope_scaling and rope_parameters disagree. Keep one of them.")
    table = "rope_scaling" if old else "rope_parameters"
    given = ConfigKeys(old or new, f"{keys.origin}, {table}")
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in keys.left:
            given.left.setdefault(key, keys.left.pop(key))
        if old and key in new and given.left.get(key) != new[key]:
            raise InputError(f"{keys.origin}: rope_scaling and rope_parameters disagree on {key}. Keep one of them.")
    given.left.setdefault("rope_type", given.take("type"))
    if not may_be_partial:
        given.expect("partial_rotary_factor", 1.0)
    kind = given.expect("rope_type", "default", "linear", "llama3", "yarn", "longrope")
    for key in ("mscale", "mscale_all_dim") if kind == "yarn" else ():
        given.expect(key, None)
    if given.beyond:
        keys.beyond += given.beyond
        keys.take("original_max_position_embeddings")
        return Rope()
    rope = Rope(given.number("rope_theta", 10_000.0), kind, fraction=given.number("partial_rotary_factor", 1.0))
    if kind == "linear":
        rope = replace(rope, factor=given.number("factor"))
    elif kind != "default":
        original = given.size("original_max_position_embeddings", max_positions)
        rope = replace(rope, original_positions=keys.size("original_max_position_embeddings", original))
        rope = {"llama3": _llama3, "yarn": _yarn, "longrope": _longrope}[kind](rope, given, max_positions)
    # A factor of no kind, or positions in several dimensions, were meant to change the arithmetic.
    if meant := [key for key in given.untaken() if key.endswith(("factor", "_attention")) or key.startswith("mrope")]:
        raise InputError(f"{given.origin}: {', '.join(meant)} is not implemented for this rope_type.")
    keys.passed_over += (f"{table}.{key}" for key in given.untaken())
    return rope


def _scaling(table: dict[str, Any]) -> dict[str, Any]:
    """Without what either spelling may keep at the config's top."""
    elsewhere = ("type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    return {"rope_type": table.get("type")} | {key: value for key, value in table.items() if key not in elsewhere}


def _llama3(rope: Rope, given: ConfigKeys, max_positions: int) -> Rope:
    low, high = given.number("low_freq_factor"), given.number("high_freq_factor")
    if high <= low:
        raise InputError(f"{given.origin}: high_freq_factor={high} must exceed low_freq_factor={low}.")
    return replace(rope, factor=given.number("factor"), turns=(low, high))


def _yarn(rope: Rope, given: ConfigKeys, max_positions: int) -> Rope:
    given.left = {key: value for key, value in given.left.items() if value is not None}
    factor = given.number("factor", max_positions / rope.original_positions)
    amplitude = given.number("attention_factor", 1 + 0.1 * math.log(max(1, factor)))
    turns = given.number("beta_slow", 1), given.number("beta_fast", 32)
    return replace(rope, factor=factor, turns=turns, whole_channels=given.flag("truncate", True), amplitude=amplitude)


def _longrope(rope: Rope, given: ConfigKeys, max_positions: int) -> Rope:
    given.left = {key: value for key, value in given.left.items() if value is not None}
    stretch = max(1, given.number("factor", max_positions / rope.original_positions))
    amplitude = given.number("attention_factor", math.sqrt(1 + math.log(stretch, max(2, rope.original_positions))))
    return replace(rope, divisors=(given.numbers("short_factor"), given.numbers("long_factor")), amplitude=amplitude)
