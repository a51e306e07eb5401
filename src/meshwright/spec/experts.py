"""What a mixture of experts states about its routers, and how a run balances them."""

from functools import lru_cache
from typing import NamedTuple

from meshwright.config.settings import BalanceForm, MoeSettings
from meshwright.errors import InputError
from meshwright.spec.params import even_share

USUAL_WEIGHT = 1e-3
"""Of either form: transformers' default for the loss, and DeepSeek-V3's rate for the bias."""


class Experts(NamedTuple):
    total: int
    """In each sparse layer."""
    top_k: int
    blocks: tuple[int, ...]
    """The sparse layers."""
    loss_weight: float = 0.0
    """The config's `router_aux_loss_coef`."""
    biases: tuple[tuple[int, str], ...] = ()
    """By block, the name of the routing bias, where the model has one of its own."""
    forms: tuple[BalanceForm, ...] = ("sequence", "bias", "none")
    """Those that its routers can take."""

    @property
    def biased_blocks(self) -> tuple[int, ...]:
        """Where some layers have a bias of their own, the others are meant to have none."""
        return tuple(block for block, _ in self.biases) or self.blocks

    def of_first_layers(self, count: int) -> "Experts | None":
        blocks = tuple(block for block in self.blocks if block <= count)
        biases = tuple((block, name) for block, name in self.biases if block <= count)
        return self._replace(blocks=blocks, biases=biases) if blocks else None


@lru_cache(maxsize=256)
def wave_shares(count: int, ep: int) -> tuple[tuple[range, ...], ...]:
    """For each wave of the all-to-all, each rank's experts in it. Two waves need two experts on every rank."""
    waves = 2 if 1 < ep <= count // 2 else 1
    ranks = [even_share(count, ep, index) for index in range(ep)]
    halves = ([(own, even_share(len(own), waves, wave)) for own in ranks] for wave in range(waves))
    return tuple(tuple(own[half.start : half.stop] for own, half in of_ranks) for of_ranks in halves)


class Balance(NamedTuple):
    form: BalanceForm = "none"
    weight: float = 0.0


def resolve_balance(settings: MoeSettings, experts: Experts | None, lacks_experts: str, keeps_bias: bool) -> Balance:
    """What is left out follows the model's config. `keeps_bias` is for LoRA, whose files cannot hold a moved one."""
    if experts is None:
        if settings.balance not in (None, "none") or settings.balance_weight:
            raise InputError(f"moe.balance and .balance_weight balance experts, and {lacks_experts}. Leave them out.")
        return Balance()
    usual: BalanceForm = "bias" if experts.biases else "sequence" if experts.loss_weight else "none"
    if keeps_bias and settings.balance == "bias":
        raise InputError(
            "moe.balance=bias would move the routers, and LoRA's adapter has no place for that. Use sequence or none."
        )
    form = settings.balance or (usual if usual in experts.forms and not (keeps_bias and usual == "bias") else "none")
    if form not in experts.forms:
        raise InputError(f"moe.balance={form} cannot steer this model's routers. Use {' or '.join(experts.forms)}.")
    if form == "none":
        if settings.balance_weight:
            why = "" if settings.balance else ", which is this model's default"
            raise InputError(
                f"moe.balance_weight has no effect with moe.balance=none{why}. Use moe.balance=sequence or bias, or "
                "moe.balance_weight=0."
            )
        return Balance()
    if settings.balance_weight is not None:
        return Balance(form, settings.balance_weight)
    return Balance(form, experts.loss_weight if form == "sequence" and experts.loss_weight else USUAL_WEIGHT)
