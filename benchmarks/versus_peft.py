"""A LoRA step against peft's with compiled layers, on one CPU rank: rank 16 on every linear layer of the decoder.

python benchmarks/versus_peft.py [--shapes small smollm2] [--precisions bf16 fp32] [--rounds 11] [--threads 1]

Exits with status 1 if a speed-up is under its target, or if the two sides' losses or gradient norms differ.
"""

import peft
import torch
import transformers
from bare_step import BareStep
from versus_transformers import main

from meshwright.spec.params import whole_box

RANK, TARGETS = 16, {"bf16": 1.15, "fp32": 1.15}


class PeftStep:
    """The twin of a `BareStep`: frozen weights in the run's precision, fp32 adapters under autocast, compiled layers
    and loss, and the fused AdamW."""

    def __init__(self, ours, shape):
        self._ours, settings, self._is_bf16 = ours, ours.config.optimizer, ours.config.train.precision == "bf16"
        config = transformers.AutoConfig.for_model(**shape.config(), use_cache=False)
        base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if self._is_bf16 else None)
        lora = peft.LoraConfig(r=RANK, lora_alpha=ours.model.tuning.alpha, target_modules="all-linear")
        self.model = peft.get_peft_model(base, lora)
        for name, parameter in base.named_parameters():
            own = name.replace(".base_layer", "").replace(".default", "")
            parameter.detach().copy_(ours.weights(own, whole_box(parameter.shape)).view_as(parameter))
        for module in base.modules():
            # Else peft widens each input to fp32, only for autocast to narrow it again.
            if hasattr(module, "cast_input_dtype_enabled"):
                module.cast_input_dtype_enabled = False
        for layer in base.model.layers:
            layer.compile()
        self._loss = torch.compile(lambda x, y: torch.nn.functional.cross_entropy(x.flatten(0, 1).float(), y.flatten()))
        self._trained = [parameter for parameter in base.parameters() if parameter.requires_grad]
        arguments = settings.lr, settings.betas, settings.eps, settings.weight_decay
        self._optimizer = torch.optim.AdamW(self._trained, *arguments, fused=True)

    def __call__(self):
        ours = self._ours
        with torch.autocast("cpu", torch.bfloat16, enabled=self._is_bf16):
            loss = self._loss(self.model(ours.tokens).logits, ours.labels)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self._trained, ours.config.optimizer.clip, foreach=True)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.item(), norm.item()


def against_peft(shape, settings):
    ours = BareStep(shape, *settings, f"lora.rank={RANK}")
    return ours, PeftStep(ours, shape)


if __name__ == "__main__":
    main(__doc__, against_peft, ("Meshwright", "peft", "speed-up"), TARGETS)
