"""Running a few steps on a layout, and putting what all ranks hold side by side with the oracle."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest
import torch

from meshwright.comm.mesh import build_mesh
from meshwright.config.settings import RunConfig
from meshwright.models.pretrained import open_pretrained
from meshwright.models.source import open_model_source
from meshwright.spec.layout import Layout, check_layout
from meshwright.spec.params import even_share, whole_box
from meshwright.trainer.batch import Batch, cut_micro_batches
from meshwright.trainer.step import Trainer
from tests.support.balancing import Balancer
from tests.support.oracle import load_model, train_reference

# With the usual eps, Adam turns the rounding of a gradient near zero into a step of full size.
OPTIMIZER = {"lr": 3e-3, "betas": (0.9, 0.95), "eps": 1e-3, "weight_decay": 0.1}
END = 1


def random_steps(count=2, batch=12, seq_len=24, vocab=101):
    """For each step, a list of (tokens, labels)."""
    ids = torch.randint(vocab, (count, batch, seq_len + 1), generator=torch.Generator().manual_seed(1))
    return [[(step[:, :-1].clone(), step[:, 1:].clone())] for step in ids]


def document_steps(count=2, batch=4, seq_len=24):
    """The first sequence is one document, and later ones have more and more, which `END` ends."""
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(END + 1, 101, (count, batch, seq_len + 1), generator=generator)
    ids[torch.rand(ids.shape, generator=generator) < torch.linspace(0, 0.5, batch)[:, None] ** 2] = END
    return [[(step[:, :-1].clone(), step[:, 1:].clone())] for step in ids]


@dataclass
class Case:
    source: object
    layout: Layout
    steps: list = field(default_factory=random_steps)
    clip: float = 0.0
    precision: str = "fp32"
    dropout: float = 0.0
    init: str = "pretrained"
    seed: int = 0
    train: dict = field(default_factory=dict)
    """Further settings of that section."""
    mask_at: int | None = None
    model: dict = field(default_factory=dict)
    """Further settings of that section."""
    moe: dict = field(default_factory=lambda: {"balance": "none"})
    spec: object = None
    """The opened model, which spares every rank the probe of a wrapped one."""

    def config(self):
        return RunConfig(
            model={"source": self.source, "dropout": self.dropout, **self.model},
            data={"seq_len": self.steps[0][0][0].shape[1]},
            train={"precision": self.precision, "seed": self.seed, **self.train},
            moe=self.moe,
            optimizer=OPTIMIZER | {"clip": self.clip, "schedule": "constant"},
        )

    def opened(self):
        return replace(self, spec=open_model_source(self.config().model).spec)

    def build(self, device):
        config, spec = self.config(), self.spec or self.opened().spec
        for tokens, _ in self.steps[0]:
            check_layout(self.layout, spec, tokens.shape[1], len(tokens))
        mesh = build_mesh(self.layout, spec, device)
        pretrained = None if self.init == "random" else open_pretrained(Path(self.source), spec)
        trainer = Trainer(config, spec, mesh, pretrained)
        self.load(trainer, pretrained)
        return mesh, trainer

    def load(self, trainer, pretrained):
        trainer.load_initial(pretrained)

    def batch(self, mesh, step):
        micro_batches, parts = [], self.steps[step - 1]
        for tokens, labels in parts:
            rows = even_share(len(tokens), self.layout.dp, mesh.dp_index)
            micro_batches += cut_micro_batches(mesh, tokens[rows], labels[rows], rows, step, self.mask_at)
        return Batch(step, micro_batches, sum(int((labels != -100).sum()) for _, labels in parts))

    def expected(self, module=None, balancer=None):
        settings = {key: value for key, value in OPTIMIZER.items() if key != "lr"} | {"end_id": self.mask_at}
        settings["balancer"] = balancer
        return train_reference(
            module or self.source, self.steps, [OPTIMIZER["lr"]] * len(self.steps), self.clip, **settings
        )


def held_pieces(trainer, buffers):
    """All that this rank holds of `buffers`, replicas included."""
    return [
        (param.name, param.shape, box, buffer[offset : offset + box.size].to("cpu", torch.float32, copy=True))
        for bucket, buffer in zip(trainer.parameters.buckets, buffers, strict=True)
        for param, box, offset in bucket.plan.pieces(bucket.span)
        if len(buffer)
    ]


def merge_pieces(pieces_by_rank):
    """Whole tensors by name. Every element must be held somewhere, and all replicas must be equal bit for bit."""
    tensors, shapes = {}, {}
    for rank, pieces in enumerate(pieces_by_rank):
        for name, shape, box, values in pieces:
            assert not values.isnan().any(), f"{name} has NaN on rank {rank}"
            shapes[name], whole = shape, whole_box(shape)
            target = tensors.setdefault(name, torch.full(whole.shape, torch.nan))[box.within(whole)]
            values, known = values.view(box.shape), ~target.isnan()
            assert torch.equal(target[known], values[known]), f"rank {rank}'s replica of {name} differs"
            target.copy_(values)
    assert [name for name, tensor in tensors.items() if tensor.isnan().any()] == []
    return {name: tensor.view(shapes[name]) for name, tensor in tensors.items()}


def train_on_rank(device, case):
    mesh, trainer = case.build(device)
    pieces, scalars = {"initial": held_pieces(trainer, trainer.state()["weight"])}, []
    for step in range(1, len(case.steps) + 1):
        mesh.ledger.clear()
        result = trainer.step(case.batch(mesh, step))
        routing = result.routing and [
            None if x is None else x.tolist() for x in (*result.routing, trainer.routing.bias)
        ]
        scalars.append((result.loss.item(), result.grad_norm.item(), routing))
        if step == 1:
            pieces["grad"] = held_pieces(trainer, [bucket.owned_grad for bucket in trainer.parameters.buckets])
    pieces |= {kind: held_pieces(trainer, buffers) for kind, buffers in trainer.state().items()}
    return scalars, pieces, mesh.ledger


@dataclass
class Observed:
    losses: list
    grad_norms: list
    tensors: dict
    """By kind: initial, grad (of the first step, after any clipping), weight, exp_avg and exp_avg_sq."""
    ledgers: list
    """Each rank's, of the last step."""
    routing: list
    """For each step of a mixture of experts: the load, the balance loss, and the bias after it."""


def observe(pool, case):
    scalars, pieces, ledgers = zip(*pool.run(case.layout.devices, train_on_rank, case), strict=True)
    assert all(own == scalars[0] for own in scalars), "the ranks disagree on the loss or the norm"
    losses, grad_norms, routing = map(list, zip(*scalars[0], strict=True))
    tensors = {kind: merge_pieces([own[kind] for own in pieces]) for kind in pieces[0]}
    return Observed(losses, grad_norms, tensors, list(ledgers), routing)


def relative_errors(actual, expected):
    assert actual.keys() == expected.keys()
    return {name: ((actual[name] - expected[name]).norm() / expected[name].norm()).item() for name in expected}


def assert_close_by_norm(actual, expected, tolerance=1e-5):
    assert {name: error for name, error in relative_errors(actual, expected).items() if not error <= tolerance} == {}


def assert_matches_oracle(pool, case, tolerance=1e-5):
    observed, expected = observe(pool, case), case.expected()
    assert observed.losses == pytest.approx(expected.losses, rel=tolerance)
    assert observed.grad_norms == pytest.approx(expected.grad_norms, rel=tolerance)
    assert_close_by_norm(observed.tensors["grad"], expected.grads, tolerance)
    assert_close_by_norm(observed.tensors["weight"], expected.weights, tolerance)
    return observed


def assert_matches_balanced_oracle(pool, case, tolerance=1e-5):
    """For a mixture of experts. Its load and its bias must be exactly the reference's."""
    observed, balancer = observe(pool, case), Balancer(module := load_model(case.source), **case.moe)
    expected = case.expected(module, balancer)
    loads, balance_losses, biases = map(list, zip(*observed.routing, strict=True))
    assert loads == balancer.loads
    assert biases[-1] == [bias.tolist() for bias in balancer.biases]
    is_sequence = case.moe["balance"] == "sequence"
    assert balance_losses == (pytest.approx(balancer.losses, rel=tolerance) if is_sequence else [None] * len(loads))
    assert_near_oracle(observed, expected, tolerance)
    # Also the small ones that the above holds only to the others' size, such as a router's.
    names = [name for name, grad in expected.grads.items() if grad.ndim > 1 and grad.any()]
    assert_close_by_norm(
        *({name: side[name] for name in names} for side in (observed.tensors["grad"], expected.grads)), tolerance
    )
    return observed


def as_stored(case, tensors):
    """Fused as the family's files, and so transformers' own parameters, have them."""
    groups = case.opened().spec.arrange().trained
    return {name: torch.cat([tensors[part] for part in group.params]) for group in groups for name in group.tensors}


def assert_near_oracle(observed, expected, tolerance=1e-5):
    """For any model. A gradient that is zero by symmetry, such as a key bias's, is held to the others' size."""
    assert observed.losses == pytest.approx(expected.losses, rel=tolerance)
    assert observed.grad_norms == pytest.approx(expected.grad_norms, rel=tolerance)
    for ours, theirs in ((observed.tensors["grad"], expected.grads), (observed.tensors["weight"], expected.weights)):
        assert ours.keys() <= theirs.keys()
        assert not any(expected.grads[name].any() for name in theirs.keys() - ours.keys())
        assert {name: error for name, error in _errors(ours, theirs).items() if not error <= tolerance} == {}


def assert_within_rounding(observed, case):
    """To 1e-5, unless the oracle itself moves further when its weights change in their last bit.

    On some processors a toy has a ReLU's input within rounding of zero, or an update that magnifies rounding.
    """
    expected = case.expected()
    with suppress(AssertionError):
        return assert_near_oracle(observed, expected)
    moves = []
    for seed in range(3):
        module, random = load_model(case.source), torch.Generator().manual_seed(seed)
        for parameter in module.parameters():
            parameter.data *= 1 + 2**-23 * torch.randint(-1, 2, parameter.shape, generator=random)
        nudged = case.expected(module)
        moves += [abs(ours / theirs - 1) for ours, theirs in zip(nudged.grad_norms, expected.grad_norms, strict=True)]
        moves += _errors(nudged.grads, expected.grads).values()
    return assert_near_oracle(observed, expected, min(max(1e-5, 1.1 * max(moves)), 1e-3))


def _errors(ours, theirs):
    least = torch.cat([tensor.flatten() for tensor in theirs.values()]).norm() / len(theirs)
    return {name: float((ours[name] - theirs[name]).norm() / theirs[name].norm().clamp(min=least)) for name in ours}
