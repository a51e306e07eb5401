"""What an attempt says before its first step: where it begins, what it trains, and what has changed."""

from typing import Any

from meshwright.model.pretrained import has_weights
from meshwright.planner.nominal import NOMINAL
from meshwright.spec.parameters import parameter_count
from meshwright.trainer.compatibility import data_begins_anew, data_differences, training_differences
from meshwright.trainer.data_notes import notes_on_data
from meshwright.trainer.job import Job
from meshwright.trainer.resume import Start
from meshwright.trainer.run_folder import RunFolder
from meshwright.watch.finding import Severity


def announce_return(folder: RunFolder, last: dict[str, Any], step: int, lost: int) -> None:
    origin = f"the checkpoint of step {step}" if step else "the beginning, because no checkpoint was saved"
    if last["kind"] in ("stop", "finish"):
        folder.log_event("resume", "info" if step else "warning", f"Resuming from {origin}.", step=step)
    else:
        cause = "The last attempt ended abruptly." if last["kind"] == "start" else last["message"].partition("\n")[0]
        message = f"{cause} Restarting from {origin}; {lost} step(s) will be redone."
        folder.log_event("restart", "warning", message, step=step, steps_lost=lost)


def announce_job(job: Job, folder: RunFolder, start: Start) -> None:
    config, model = job.config, job.source.spec
    tokens = config.train.steps * job.request.workload.tokens_per_step
    folder.log_event(
        "start",
        "info",
        f"Training {config.model.source} ({parameter_count(model):,} parameters, {config.model.init} weights, "
        f"{config.train.precision}) for {config.train.steps:,} steps, {tokens:,} tokens.",
    )
    for note in notes_on_data(job, start):
        folder.log_event(*note)
    _announce_layout(job, folder)
    folder.log_event("compile", job.compiling.severity, job.compiling.message, compile=config.train.compile)
    if config.optimizer.warmup_steps > config.train.steps:
        message = f"The run ends at step {config.train.steps}, before the warm-up reaches optimizer.lr."
        folder.log_event("warmup", "warning", message)
    if not job.pretrained and job.source.folder and has_weights(job.source.folder):
        folder.log_event("init", "info", f"model.init=random, so the weights of {config.model.source} are not used.")
    if job.seq_len > model.max_positions:
        message = f"data.seq_len={job.seq_len} exceeds the model's max_position_embeddings={model.max_positions}."
        folder.log_event("seq_len", "warning", message)
    if job.tokenizer and job.pretrained and config.data.tokenizer != config.model.source:
        message = f"These pretrained weights get the tokenizer {config.data.tokenizer}, which did not come with them."
        folder.log_event("tokenizer", "warning", message)


def _announce_layout(job: Job, folder: RunFolder) -> None:
    cluster, planned = job.request.cluster, [key for key, value in job.request.fixed if value is None]
    message = f"Layout on {job.layout.devices} {cluster.device.type} rank(s): {job.layout}."
    if planned:
        basis = "nominal speeds" if cluster.name == NOMINAL else f"the cluster {cluster.name}"
        message += f" Planned for {basis}: {', '.join(planned)}."
    folder.log_event("layout", "info", message)
    if moved := sum(place != rank for place, rank in enumerate(job.launcher_ranks)):
        message = f"Renumbered {moved} of the launcher's ranks, so that neighbours in the mesh share the fastest links."
        folder.log_event("rank_map", "info", message, launcher_ranks=job.launcher_ranks)
    for kind, message, is_costly in job.cautions:
        hint = " These speeds are nominal; `meshwright probe` and run.cluster give the real ones."
        severity: Severity = "warning" if is_costly or kind in ("placement", "memory") else "info"
        folder.log_event(kind, severity, message + hint * (kind == "placement" and cluster.name == NOMINAL))


def announce_changes(job: Job, folder: RunFolder, start: Start) -> None:
    if start.saved is None:
        return
    if changes := data_differences(job, start.saved):
        effect = "begins anew" if data_begins_anew(job, start.saved) else "goes on, with other document boundaries"
        folder.log_event("data_changed", "warning", f"The data {effect} ({'; '.join(changes)}).")
    was, now = start.saved.settings["data"].get("validation"), job.config.data.model_dump()["validation"]
    if was and now and was != now:
        message = f"data.validation was {was} and is {now}. Validation losses before and after may not compare."
        folder.log_event("settings_changed", "warning", message)
    if changes := training_differences(job, start.saved.settings):
        message = f"Settings differ from the checkpoint's ({'; '.join(changes)})."
        if (
            start.saved.settings["train"].get("steps") != job.config.train.steps
            and job.config.optimizer.schedule != "constant"
        ):
            message += f" The learning rate follows the {job.config.optimizer.schedule} schedule for the new length."
        folder.log_event("settings_changed", "warning", message)
