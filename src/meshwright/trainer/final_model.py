"""The `model/` folder of a finished run."""

import shutil
from pathlib import Path

from meshwright.comm.mesh import Mesh
from meshwright.model.export import export_order, write_config, write_weights
from meshwright.parallel.assemble import Assembler
from meshwright.spec.parameters import parameter_shapes
from meshwright.trainer.job import Job
from meshwright.trainer.step import Trainer


def write_final_model(job: Job, mesh: Mesh, trainer: Trainer, folder: Path) -> None:
    """All ranks call this. The folder appears whole or not at all."""
    assemble = Assembler(mesh, trainer.unique_pieces(trainer.state()["weight"]))
    if mesh.rank > 0:
        for name, band in export_order(parameter_shapes(job.source.spec)):
            assemble(name, band)
        return
    partial = folder.with_suffix(".partial")
    partial.mkdir()
    write_weights(partial, job.source.spec, assemble, trainer.dtype)
    config = dict(job.source.config)
    if job.tokenizer and job.config.data.tokenizer != job.config.model.source:
        # The source's special tokens belong to another tokenizer.
        config |= {"bos_token_id": None, "eos_token_id": job.tokenizer.end_id}
    elif job.source.folder and (generation := job.source.folder / "generation_config.json").exists():
        shutil.copyfile(generation, partial / generation.name)
    write_config(partial, config, trainer.dtype)
    if job.tokenizer:
        job.tokenizer.save(partial)
    partial.rename(folder)
