"""Cases with frozen weights, adapters or a recipe, and peft as their oracle."""

from dataclasses import dataclass, field, replace

import pytest
import torch

from meshwright.models.adapters import Lora, peft_tensors, write_adapter
from meshwright.models.tuning import tuned
from meshwright.spec.params import whole_box
from tests.support.cases import Case, assert_close_by_norm, observe
from tests.support.oracle import load_model


@dataclass
class TunedCase(Case):
    lora: dict = field(default_factory=dict)
    optimizer: dict = field(default_factory=dict)

    def config(self):
        return super().config().replace(lora=self.lora, optimizer=self.optimizer)

    def opened(self):
        return replace(self, spec=tuned(super().opened().spec, self.config()))

    def load(self, trainer, pretrained):
        """With B not zero, or a wrong gradient of A would not show."""
        trainer.load_initial(pretrained, b_gain=0.5)


def reader_of(tensors):
    def read(name, box):
        whole = whole_box(tensors[name].shape)
        return tensors[name].view(whole.shape)[box.within(whole)]

    return read


def with_adapter(base, folder, **keywords):
    import peft

    model = peft.PeftModel.from_pretrained(base, folder, **keywords)
    stored = peft.load_peft_weights(str(folder))
    # peft only warns of a tensor that it has no place for, or lacks.
    torch.testing.assert_close(peft.get_peft_model_state_dict(model, save_embedding_layers=False), stored)
    return model


def as_in_peft(model, tensors):
    """From the names of the model's parameters to those of an adapter's file."""
    import peft

    return peft.get_peft_model_state_dict(model, model.state_dict() | tensors, save_embedding_layers=False)


def assert_matches_peft(pool, case, folder, tolerance=1e-5):
    """peft begins with the adapter that the ranks began with, and trains it with stock AdamW."""
    observed, spec = observe(pool, case := case.opened()), case.spec
    lora = Lora.of(spec)

    def stored(kind):
        return peft_tensors(lora, spec.shapes, reader_of(observed.tensors[kind]))

    write_adapter(folder, lora, stored("initial"), {})
    model = with_adapter(load_model(case.source), folder, is_trainable=True)
    expected = case.expected(model)
    assert observed.losses == pytest.approx(expected.losses, rel=tolerance)
    assert observed.grad_norms == pytest.approx(expected.grad_norms, rel=tolerance)
    assert_close_by_norm(stored("grad"), as_in_peft(model, expected.grads), tolerance)
    assert_close_by_norm(stored("weight"), as_in_peft(model, expected.weights), tolerance)
    assert observed.tensors["grad"].keys() == spec.whole_params.keys() - set(spec.frozen)
    for name in spec.frozen:
        assert torch.equal(observed.tensors["weight"][name], observed.tensors["initial"][name])
    return observed
