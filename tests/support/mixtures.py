"""Small mixtures of experts, with routers that are rigged to make the rare cases happen."""

import torch

from tests.support.oracle import MIXTURES, load_model, save_random_model
from tests.support.zoo import save_small_model

WRAPPED = {
    "deepseek_v3": {
        "n_routed_experts": 8,
        "num_local_experts": 8,
        "n_group": 4,
        "topk_group": 2,
        "num_hidden_layers": 3,
    },
    "gpt_oss": {"num_experts": 5, "num_local_experts": 5, "num_hidden_layers": 2, "swiglu_limit": 0.5},
    "olmoe": {"num_experts": 5, "num_local_experts": 5, "num_hidden_layers": 2, "intermediate_size": 13},
}
NONE = {"balance": "none"}
SEQUENCE = {"balance": "sequence", "balance_weight": 0.3}
BIAS = {"balance": "bias", "balance_weight": 0.02}


def save_mixture(name, folder, router="random", **changes):
    """`router` may also be zeros, or starving: then no token goes to the last three experts."""
    if name in MIXTURES:
        save_random_model(name, folder, **changes)
    else:
        save_small_model(name, folder, **WRAPPED[name] | changes)
    model = load_model(folder)
    with torch.no_grad():
        for each in (module for module in model.modules() if type(module).__name__.endswith("Router")):
            if hasattr(each, "e_score_correction_bias"):
                # bf16 cannot tell these apart.
                each.e_score_correction_bias += 4 + 1e-3 * torch.arange(len(each.weight))
            if router == "zeros":
                each.weight.zero_()
            elif router == "starving":
                each.weight[-3:, 0] = -5
        if router == "starving":
            model.get_input_embeddings().weight[:, 0] = 2
    model.save_pretrained(folder)
    return folder
