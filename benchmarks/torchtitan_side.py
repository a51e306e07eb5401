"""torchtitan's own trainer on one GPU, for gpu.py: `torchtitan_side.py CONFIG.json [its options]`.

Only the model's sizes and the source of tokens are replaced. Each step is timed as Meshwright times its own.
"""

import dataclasses
import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torchtitan.config import ConfigManager
from torchtitan.models import llama3, qwen3
from torchtitan.models.moe import MoEArgs
from torchtitan.protocols.train_spec import register_train_spec
from torchtitan.train import Trainer


def model_arguments(config):
    # torchtitan has no setting for the MLP's width: it rounds 8/3 of the hidden size up to `multiple_of`.
    if 3 * config["intermediate_size"] < 8 * config["hidden_size"]:
        raise ValueError("The MLP must be at least 8/3 as wide as the hidden size.")
    return llama3.TransformerModelArgs(
        dim=config["hidden_size"],
        n_layers=config["num_hidden_layers"],
        n_heads=config["num_attention_heads"],
        n_kv_heads=config["num_key_value_heads"],
        vocab_size=config["vocab_size"],
        multiple_of=config["intermediate_size"],
        norm_eps=config["rms_norm_eps"],
        rope_theta=config["rope_theta"],
    )


def sparse_model_arguments(config):
    """With its grouped GEMMs, and no balancing."""
    routing = {"score_func": "softmax", "route_norm": True, "score_before_experts": False, "load_balance_coeff": None}
    return qwen3.Qwen3ModelArgs(
        dim=config["hidden_size"],
        n_layers=config["num_hidden_layers"],
        n_heads=config["num_attention_heads"],
        n_kv_heads=config["num_key_value_heads"],
        head_dim=config["head_dim"],
        vocab_size=config["vocab_size"],
        norm_eps=config["rms_norm_eps"],
        rope_theta=config["rope_theta"],
        moe_enabled=True,
        moe_inter_dim=config["moe_intermediate_size"],
        moe_args=MoEArgs(config["num_experts"], num_shared_experts=0, top_k=config["num_experts_per_tok"], **routing),
    )


def micro_batches(job_config, **_):
    training = job_config.training
    ids = torch.from_numpy(np.load(training.dataset_path)).long()
    batches = ids.view(-1, training.local_batch_size, training.seq_len + 1)
    return [({"input": rows[:, :-1].contiguous()}, rows[:, 1:].contiguous()) for rows in batches]


class TimedTrainer(Trainer):
    def train_step(self, data_iterator):
        began, tokens_before = time.perf_counter(), self.ntokens_seen
        super().train_step(data_iterator)
        torch.cuda.synchronize()
        metrics = {
            "tokens_per_s": (self.ntokens_seen - tokens_before) / (time.perf_counter() - began),
            "peak_memory_bytes": torch.cuda.max_memory_allocated(),
        }
        with Path(self.job_config.job.dump_folder, "metrics.jsonl").open("a") as file:
            print(json.dumps(metrics), file=file)


def main():
    config_path, *options = sys.argv[1:]
    config = json.loads(Path(config_path).read_text())
    family, arguments = (qwen3, sparse_model_arguments) if "num_experts" in config else (llama3, model_arguments)
    spec = dataclasses.replace(
        family.get_train_spec(),
        model_args={"given": arguments(config)},
        build_tokenizer_fn=None,
        build_dataloader_fn=micro_batches,
        state_dict_adapter=None,
    )
    register_train_spec("benchmark", spec)
    # A world of one needs neither torchrun nor a port.
    os.environ["LOCAL_RANK"] = "0"
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    trainer = TimedTrainer(ConfigManager().parse_args(["--model.name=benchmark", "--model.flavor=given", *options]))
    trainer.train()
    trainer.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
