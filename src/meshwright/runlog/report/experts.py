"""The load of each sparse layer's experts, from a run's metrics."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from meshwright.runlog.events import number


class LayerLoad(NamedTuple):
    layer: str
    first: float
    worst: float
    last: float
    """These three are the busiest expert's tokens over the mean."""
    shares: list[float]
    """The same for every expert, at the last step that has their counts."""


@dataclass
class ExpertLoads:
    counted_at: int | None = None
    _layers: dict[str, LayerLoad] = field(default_factory=dict)

    @property
    def layers(self) -> list[LayerLoad]:
        return list(self._layers.values())

    def add(self, line: Mapping[str, Any]) -> None:
        for layer, figure in _table(line, "expert_load").items():
            if load := number(figure):
                known = self._layers.get(layer) or LayerLoad(layer, load, load, load, [])
                self._layers[layer] = known._replace(worst=max(known.worst, load), last=load)
        for layer, figures in _table(line, "expert_tokens").items():
            counts = [number(figure) or 0 for figure in figures] if isinstance(figures, list) else []
            if layer in self._layers and sum(counts) > 0:
                shares = [count * len(counts) / sum(counts) for count in counts]
                self._layers[layer], self.counted_at = self._layers[layer]._replace(shares=shares), line.get("step")


def _table(line: Mapping[str, Any], key: str) -> dict[str, Any]:
    return table if isinstance(table := line.get(key), dict) else {}
