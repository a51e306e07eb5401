"""What a user's own code sees: callbacks, and the attention function for a module of `model.factory`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol, SupportsFloat

from meshwright.storage.files import Place

if TYPE_CHECKING:
    from torch import Tensor


class RunView(Protocol):
    """A run between two steps."""

    step: int
    """The steps that are done."""
    steps: int
    """`train.steps`."""
    run_dir: Place
    """A Path or, of a URL, an object that prints as that URL and has `/`, `read_bytes` and `write_bytes`."""
    metrics: Mapping[str, Any]
    """This step's line of metrics.jsonl, as far as it is known."""

    def log(self, name: str, value: SupportsFloat) -> None:
        """Add a number to this step's metrics."""

    def weights(self) -> "Mapping[str, Tensor]":
        """The whole fp32 weights on the host, for `load_state_dict`. Each is gathered when it is asked for."""

    def stop(self) -> None:
        """Save this step and end the run."""


class Callback(Protocol):
    """What `run.callbacks` names: a class that takes no argument. It runs on rank 0 alone."""

    def after_step(self, run: RunView) -> None: ...


def attention(
    q: "Tensor",
    k: "Tensor",
    v: "Tensor",
    *,
    scale: float | None = None,
    window: int | None = None,
    dropout: float = 0.0,
) -> "Tensor":
    """Causal attention that context parallelism and the document mask can reach. It also works outside a run.

    The tensors are [batch, heads, positions, head_dim], as for `scaled_dot_product_attention`, and k and v may have
    fewer heads. With `window`, a query sees that many keys, its own included.
    """
    from meshwright.parallel.attention import Form, module_attention

    form = Form(scale, window, dropout=dropout)
    return module_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), form).transpose(1, 2)
