"""The `model/` folder of a finished run."""

import shutil

from meshwright.comm.mesh import Mesh
from meshwright.models.export import export_order, write_description, write_weights
from meshwright.models.llama.spec import parameter_shapes
from meshwright.parallel.zero import Assembler
from meshwright.runlog.folder import RunFolder
from meshwright.storage import sync
from meshwright.trainer.job import Job
from meshwright.trainer.step import Trainer


def write_final_model(job: Job, mesh: Mesh, trainer: Trainer, folder: RunFolder) -> None:
    """All ranks call this. The folder appears whole or not at all, in place of the one from an earlier finish."""
    assemble = Assembler(mesh, trainer.unique_pieces(trainer.state()["weight"]))
    if mesh.rank > 0:
        for name, band in export_order(parameter_shapes(job.source.spec)):
            assemble(name, band)
        return
    partial, earlier = folder.path / ".model.partial", folder.path / ".model.earlier"
    for leftover in (partial, earlier):
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir()
    write_weights(partial, job.source.spec, assemble, trainer.dtype)
    tokenizer = folder.tokenizer(job.tokenizer.fingerprint) if job.tokenizer else None
    write_description(partial, job.exported_config, job.generation_config, tokenizer, trainer.dtype)
    for path in (*partial.rglob("*"), partial):
        sync(path)
    if folder.model.exists():
        folder.model.rename(earlier)
    partial.rename(folder.model)
    sync(folder.path)
    shutil.rmtree(earlier, ignore_errors=True)
