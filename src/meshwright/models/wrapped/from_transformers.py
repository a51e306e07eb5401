"""A causal LM of transformers: building it from a config alone, and giving it the engine's attention."""

import inspect
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.masking_utils import AttentionMaskInterface

from meshwright.config.imports import describe_error
from meshwright.errors import InputError
from meshwright.models.wrapped.anatomy import Origin
from meshwright.parallel.attention import Form, module_attention

OURS = "meshwright"


def constructor(origin: Origin, dtype: torch.dtype) -> Callable[[], nn.Module]:
    config = read_config(origin)
    has_tower = any(getattr(config, key, None) is not None for key in ("vision_config", "vision_tower_config"))
    auto: Any = transformers.AutoModelForCausalLM
    if has_tower and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        auto = transformers.AutoModelForImageTextToText
    elif type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"{origin.name}: transformers has no causal LM for model_type={config.model_type!r}.")
    for each in (config, config.get_text_config()):
        for key in ("use_cache", "output_router_logits", "output_hidden_states", "output_attentions"):
            if getattr(each, key, None):
                setattr(each, key, False)
    # The engine's experts are checked against the model's plain ones, which also take widths that align with nothing.
    kernels = {"attn_implementation": origin.attention, "experts_implementation": "eager"}
    return partial(auto.from_config, config, dtype=dtype, trust_remote_code=False, **kernels)


def read_config(origin: Origin) -> Any:
    """transformers sees a folder with nothing but the config, less every key that could name code to load."""
    keys = json.loads(origin.config, object_hook=lambda keys: {k: v for k, v in keys.items() if not _names_code(k)})
    if keys["model_type"] not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{origin.name}: transformers {transformers.__version__} does not know model_type={keys['model_type']!r}, "
            "and code from a model's repository is never run. Upgrade transformers, or write a model.factory."
        )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(keys), encoding="utf-8")
        try:
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # Each config class validates in its own way.
            cause = error.__cause__ or error
            raise InputError(f"{origin.name}: transformers refuses this config: {describe_error(cause)}.") from error


def unread_keys(origin: Origin) -> list[str]:
    """The keys, dotted, that the code of this model does not read."""
    return list(_unread(json.loads(origin.config), read_config(origin)))


def _unread(keys: dict[str, Any], config: Any) -> Iterator[str]:
    """A config keeps any key that it is given, so only the model's source tells which are read."""
    source = Path(inspect.getfile(type(config)))
    code = "".join(file.read_text(encoding="utf-8") for file in source.parent.glob("[cm]*.py"))
    own = config if "text_config" in keys else getattr(config, "text_config", None) or config
    read = {each.name for each in (*fields(config), *fields(own))} | {"model_type", "quantization_config"}
    read |= {*config.attribute_map, *config.attribute_map.values()}
    if "text_config" not in keys:
        read |= {*re.findall(r"""(?:config\.|config, ["']|kwargs\.\w+\(["']|attr\(self, ["'])(\w+)""", code)}
        read |= {*re.findall(r"self\.(\w+)", source.read_text(encoding="utf-8"))}
    of_rope = {*re.findall(r"\w+", code + inspect.getsource(transformers.modeling_rope_utils))}
    if "rope_parameters" in read:
        read |= {"rope_theta", "rope_scaling", "original_max_position_embeddings"}
    for key, value in keys.items():
        if key in config.sub_configs and isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in _unread(value, getattr(config, key)))
        elif key not in read and not key.startswith("_"):
            yield key
        elif key == "rope_scaling" and isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in value if inner not in of_rope)


def _names_code(key: str) -> bool:
    private = key.startswith("_") and not key.endswith("__")
    return private or key.endswith("_implementation") or key in ("auto_map", "custom_pipelines", "configuration_files")


@dataclass(frozen=True)
class Causal:
    """It stands in for the mask of a layer whose attention is ours."""

    window: int | None
    request: dict[str, Any] = field(compare=False)
    """What transformers asked for."""

    def is_as_requested(self) -> bool:
        """A few tokens cannot show a window's width, so that must be the config's own, with nothing laid over it."""
        if self.request.get("use_vmap"):
            return False
        at, zero = torch.arange(self.request["q_length"]), torch.zeros(1, 1, dtype=torch.int64)
        distance = at[:, None] - at
        band = (distance >= 0) & (distance < (self.window or len(at)))
        is_known = self.window in (None, getattr(self.request["config"], "sliding_window", None))
        return is_known and bool((self.request["mask_function"](zero, zero, at[:, None], at[None]) == band).all())


def _mask(**request: Any) -> Causal:
    return Causal(request.get("local_size"), request)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_ids: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, Causal) or any(isinstance(other, Tensor) for other in others.values()):
        raise NotImplementedError("it has a mask or a bias of its own")
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    return module_attention(q, k, v, Form(scaling, attention_mask.window, softcap, s_aux, dropout)), None


transformers.AttentionInterface.register(OURS, _attention)
AttentionMaskInterface.register(OURS, _mask)
