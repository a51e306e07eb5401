"""The loop over steps, on one rank."""

import math

import torch

from meshwright.comm.mesh import build_mesh
from meshwright.data.samples import Samples
from meshwright.errors import RunError
from meshwright.model.random_init import RandomWeights
from meshwright.spec.parameters import parameter_count
from meshwright.trainer.batch import read_batch
from meshwright.trainer.final_model import write_final_model
from meshwright.trainer.job import Job, run_dir_of
from meshwright.trainer.meter import Meter
from meshwright.trainer.progress import progress_display
from meshwright.trainer.run_folder import RunFolder
from meshwright.trainer.step import Trainer


def run_steps(job: Job, device: torch.device, local_ranks: int) -> None:
    config, model, folder = job.config, job.source.spec, RunFolder(run_dir_of(job.config))
    mesh = build_mesh(job.layout, model, device)
    trainer = Trainer(config, model, mesh)
    trainer.parameters.load(job.pretrained or RandomWeights(model, config.train.seed))
    samples, size = Samples(job.corpus, job.seq_len, config.train.seed), config.train.global_batch
    meter = Meter(mesh, model, job.seq_len, trainer.dtype, local_ranks)
    if mesh.rank == 0:
        _announce(job, folder, meter)

    with progress_display(config.train.steps, visible=mesh.rank == 0) as show:
        for step in range(1, config.train.steps + 1):
            batch, digest = read_batch(mesh, samples, range((step - 1) * size, step * size), step)
            metrics = meter.measure(batch, trainer.step(batch), digest)
            if not math.isfinite(metrics["loss"] + metrics["grad_norm"]):
                raise RunError(
                    f"Step {step} has loss {metrics['loss']} and gradient norm {metrics['grad_norm']}. "
                    "Lower optimizer.lr, or raise optimizer.warmup_steps."
                )
            if mesh.rank == 0:
                folder.log_metrics(metrics)
                show(metrics)
    write_final_model(job, mesh, trainer, folder.model)
    if mesh.rank == 0:
        folder.log_event("finish", "info", f"Finished {config.train.steps} steps.", show=False)
    # No rank may leave while another still reads from it.
    mesh.world.all_reduce(torch.zeros(1, device=device), "finish").wait().item()


def _announce(job: Job, folder: RunFolder, meter: Meter) -> None:
    config, model = job.config, job.source.spec
    epochs = config.train.steps * config.train.global_batch / job.corpus.sample_count(job.seq_len)
    folder.log_event(
        "start",
        "info",
        f"Training {config.model.source} ({parameter_count(model):,} parameters, {config.model.init} weights, "
        f"{config.train.precision}) for {epochs:.3g} epochs of {job.corpus.tokens:,} tokens.",
    )
    folder.log_event("layout", "info", f"Layout on {job.layout.devices} {job.device_type} rank(s): {job.layout}.")
    folder.log_event("peak", "info", meter.peak_note)
    if job.seq_len > model.max_positions:
        message = f"data.seq_len={job.seq_len} exceeds the model's max_position_embeddings={model.max_positions}."
        folder.log_event("seq_len", "warning", message)
    if job.tokenizer and job.pretrained and config.data.tokenizer != config.model.source:
        message = f"These pretrained weights get the tokenizer {config.data.tokenizer}, which did not come with them."
        folder.log_event("tokenizer", "warning", message)
