"""Muon's oracle: transformers' model in one process, its matrices unfused by hand, and a plain Newton-Schulz."""

import math
import re

import torch

from tests.support.cases import OPTIMIZER, held_pieces, merge_pieces, random_steps
from tests.support.oracle import load_model
from tests.support.tuned import TunedCase

QUINTIC = (3.4445, -4.7750, 2.0315)
GAIN = QUINTIC[0] ** 5
"""The most by which five iterations magnify an error."""
GRADIENT_TOLERANCE = 1e-5


def muon_case(source, layout, steps=None, clip=0.5, **keys):
    optimizer = {"name": "muon"} | keys.pop("optimizer", {})
    steps = steps or random_steps(2, batch=2 * layout.dp * layout.micro_batch)
    return TunedCase(source, layout, steps, clip, optimizer=optimizer, **keys).opened()


def newton_schulz(matrix):
    (a, b, c), x = QUINTIC, matrix / max(matrix.norm(), 1e-7)
    for _ in range(5):
        cube = x @ (x.T @ x)
        x = a * x + b * cube + c * cube @ (x.T @ x)
    return x


def is_hidden(name, tensor):
    is_matrix = tensor.ndim > 1 and "bias" not in name and min(tensor.shape[-2:]) > 1
    return is_matrix and bool(re.search(r"\.(layers|h)\.", name))


def unfused(config, name, tensor):
    """The logical matrices. The rows of one may have a dim for the head."""
    if tensor.ndim == 3:
        return [part for expert in tensor for part in unfused(config, name, expert)]
    if config.model_type in ("gpt2", "gpt_oss") and re.search(r"(c_attn.weight|gate_up_proj)$", name):
        tensor = tensor.T
    if "lora_A" in name:
        return [tensor]
    if "gate_up_proj" in name:
        return [tensor[::2], tensor[1::2]] if config.model_type == "gpt_oss" else tensor.chunk(2)
    if "qkv_proj" in name:
        return tensor.split(
            [config.head_dim * n for n in (config.num_attention_heads, *[config.num_key_value_heads] * 2)]
        )
    if "query_key_value" in name:
        return tensor.view(config.num_attention_heads, 3, -1, tensor.shape[1]).unbind(1)
    return tensor.chunk(3) if "c_attn" in name else [tensor]


def states_on_rank(device, case):
    """The weights before each step and after the last, the last momentum, and the last step's ledger."""
    mesh, trainer = case.build(device)
    weights = [held_pieces(trainer, trainer.state()["weight"])]
    for step in range(1, len(case.steps) + 1):
        mesh.ledger.clear()
        trainer.step(case.batch(mesh, step))
        weights.append(held_pieces(trainer, trainer.state()["weight"]))
    return weights, held_pieces(trainer, trainer.state()["exp_avg"]), mesh.ledger


def observe_states(pool, case):
    """Merging them checks that replicas are equal bit for bit."""
    weights, momenta, ledgers = zip(*pool.run(case.layout.devices, states_on_rank, case), strict=True)
    return [merge_pieces(step) for step in zip(*weights, strict=True)], merge_pieces(momenta), ledgers


def _backward(model, spec, leaves, tokens, labels):
    weights = dict(leaves)
    for adapter in spec.adapters:
        for name, b in zip(adapter.weights, adapter.bs, strict=True):
            change = spec.tuning.scale * leaves[b] @ leaves[adapter.a]
            weights[name] = weights[name] + (change.mT if adapter.is_transposed else change)
    state = {
        name: torch.cat([weights[part] for part in spec.module_params[name]]) for name, _ in model.named_parameters()
    }
    logits = torch.func.functional_call(model, state, (tokens,), {"use_cache": False}).logits
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()


def update_errors(case, weights, momenta):
    """For each logical matrix and step: the update's relative error, and the bound of docs/recipes.md on it.

    Each step of the reference begins at the run's own weights, so that the bound need hold for one step only.
    """
    model, lr, decay = load_model(case.source), OPTIMIZER["lr"], OPTIMIZER["weight_decay"]
    leaves = {name: each.clone().requires_grad_(name not in case.spec.frozen) for name, each in weights[0].items()}
    trained = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    own = {name: torch.zeros_like(leaf) for name, leaf in trained.items() if is_hidden(name, leaf)}
    others = {name: leaf for name, leaf in trained.items() if name not in own}
    groups = [{"params": [leaf], "weight_decay": decay * (leaf.ndim > 1)} for leaf in others.values()]
    adamw = torch.optim.AdamW(groups or [torch.zeros(1)], lr, OPTIMIZER["betas"], OPTIMIZER["eps"])
    beta, errors = case.optimizer.get("momentum", 0.95), {}
    for step, ((batch,), before, after) in enumerate(zip(case.steps, weights, weights[1:], strict=False)):
        for name, leaf in leaves.items():
            leaf.data, leaf.grad = before[name].clone(), None
        _backward(model, case.spec, leaves, *batch)
        torch.nn.utils.clip_grad_norm_(trained.values(), case.clip or math.inf)
        adamw.step()
        for name in leaves.keys() - own.keys():
            torch.testing.assert_close(after[name], leaves[name].data, rtol=0, atol=1e-3 * lr)
        for name, momentum in own.items():
            grad = leaves[name].grad
            momentum.mul_(beta).add_((1 - beta) * grad)
            applied = (before[name].double() * (1 - lr * decay) - after[name]) / lr
            both = (unfused(model.config, name, each) for each in ((1 - beta) * grad + beta * momentum, applied))
            for number, (direction, actual) in enumerate(zip(*both, strict=True)):
                direction, actual = direction.flatten(0, -2), actual.flatten(0, -2)
                expected, scale = newton_schulz(direction), 0.2 * math.sqrt(max(direction.shape))
                size = max(float(expected.norm()), 0.68)
                error = float((actual / scale - expected).norm()) / size
                errors[name, number, step] = error, GAIN * GRADIENT_TOLERANCE / size
    for name, momentum in own.items():
        assert (momenta[name] - momentum).norm() <= GRADIENT_TOLERANCE * momentum.norm(), name
    return errors


def assert_matches_muon_oracle(pool, case):
    weights, momenta, ledgers = observe_states(pool, case)
    errors = update_errors(case, weights, momenta)
    assert errors
    assert {key: pair for key, pair in errors.items() if not pair[0] <= pair[1]} == {}
    print("worst error {:.1e}, with a bound of {:.1e}".format(*max(errors.values())))
    return ledgers
