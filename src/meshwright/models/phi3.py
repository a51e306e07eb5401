"""Phi-3 and Phi-4: a Llama that may rotate only part of each head, and whose files keep its matrices fused."""

from meshwright.models.config_keys import ConfigKeys
from meshwright.models.llama.config import read_decoder, read_windows
from meshwright.models.llama.spec import LayerSpec, Llama
from meshwright.spec.params import Arrangement, Shapes, Stored

_FUSED = {"self_attn": "qkv_proj", "mlp": "gate_up_proj"}
_UNUSED = {
    "attention_bias": False,
    "mlp_bias": False,
    "lm_head_bias": False,
    "full_attn_mod": 1,
    "interpolate_factor": 1,
}


class Phi3(Llama):
    def fused_columns(self, branch: str) -> str:
        return f"{branch}.{_FUSED[branch]}"

    @property
    def fused(self) -> dict[str, tuple[str, ...]]:
        return {
            f"{prefix}{self.fused_columns(branch.name)}.weight": tuple(prefix + name for name in branch.column_weights)
            for prefix in map(self.prefix, range(1, self.layers + 1))
            for branch in LayerSpec(self, None).branches(1, 0)
        }

    def arrange(self, tensors: Shapes | None = None) -> Arrangement:
        fused: dict[str, Stored] = {}
        for tensor, names in self.fused.items():
            shape = sum(self.shapes[name][0] for name in names), self.hidden
            fused |= dict.fromkeys(names, Stored(names, {tensor: shape}))
        groups = (fused.get(plain.params[0], plain) for plain in super().arrange(tensors).trained)
        return Arrangement([*{group.params: group for group in groups}.values()])


def read_phi3(keys: ConfigKeys) -> Phi3:
    keys.with_defaults(max_position_embeddings=4096, original_max_position_embeddings=4096)
    keys.with_defaults(rms_norm_eps=1e-5, pad_token_id=32_000)
    for key in ("resid_pdrop", "embd_pdrop"):
        keys.expect(key, 0.0)
    for key in ("rope_scaling", "rope_parameters"):
        # Early releases had other names for LongRoPE, which transformers knows.
        if isinstance(rope := keys.left.get(key), dict):
            named = ConfigKeys({"rope_type": rope.get("type")} | rope, keys.origin)
            named.expect("rope_type", "default", "longrope")
            keys.beyond += named.beyond
            keys.left[key] = None if named.beyond else rope
    for key, usual in _UNUSED.items():
        keys.require(key, usual)
    keys.require("layer_types", None)
    shared = read_decoder(keys, "Phi3ForCausalLM", may_rotate_part=True)
    # The code that `auto_map` names is the copy of transformers' own that the first releases came with.
    keys.take("auto_map")
    keys.take("original_max_position_embeddings")
    return Phi3(**shared, **read_windows(keys, shared["layers"], 0))
