from typing import TYPE_CHECKING

import typer

from meshwright.cli.arguments import Nproc, Settings, load_settings
from meshwright.cli.tables import output, table
from meshwright.errors import CHECK_FAILED
from meshwright.launch.ranks import open_ranks

if TYPE_CHECKING:
    from meshwright.trainer.job import Job
    from meshwright.trainer.verification_scope import Scope
    from meshwright.trainer.verification_verdict import Verdict


def verify(settings: Settings = None, nproc: Nproc = None) -> None:
    """Compare this layout's loss and gradients with those of one unsplit process."""
    config = load_settings(settings)
    with open_ranks(config, nproc) as ranks:
        from meshwright.launch.training import verify_on

        job, scope, verdict = verify_on(ranks, config)
        # Before any rank exits, because a launcher then ends the others.
        if verdict:
            _show(job, scope, verdict)
        agrees = ranks.decide(lambda: verdict is not None and verdict.cause is None)
    if not agrees:
        raise typer.Exit(CHECK_FAILED)


def _show(job: "Job", scope: "Scope", verdict: "Verdict") -> None:
    print(f"{job.layout}, against one unsplit process")
    print(f"{scope.model.layers} layers, {scope.global_batch} x {job.seq_len} tokens, {job.config.train.precision}")
    print(*scope.cuts, "", sep="\n")
    rows = (
        (what, f"{split:.7g}", f"{unsplit:.7g}", f"{error:.1e}", f"{tolerance:.1e}")
        for what, split, unsplit, error, tolerance in verdict.rows
    )
    output().print(table(["<", "layout", "unsplit", "error", "tolerance"], rows))
    print("", *_conclusion(verdict), sep="\n", flush=True)


def _conclusion(verdict: "Verdict") -> list[str]:
    if verdict.cause is None:
        return [f"OK: the loss, the gradient norm and all {verdict.tensors} gradients agree, and replicas are equal."]
    if names := verdict.differing:
        lines = [f"DIFFERENT: {len(names)} of {verdict.tensors} gradients. The first in backward order is {names[0]}."]
    else:
        lines = ["DIFFERENT, although every single gradient agrees."]
    if unequal := verdict.unequal_replicas:
        lines.append(f"The replicas of {len(unequal)} are not equal, first those of {unequal[0]}.")
    return [*lines, f"Likeliest cause: {verdict.cause}"]
