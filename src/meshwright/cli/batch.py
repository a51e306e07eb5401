import json
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from meshwright.cli.arguments import AsJson
from meshwright.cli.tables import printable
from meshwright.runlog.folder import RunFolder


def batch(run_dir: Path, step: Annotated[int, typer.Argument(min=1)], as_json: AsJson = False) -> None:
    """Show the samples that a step trained on, or will."""
    from meshwright.trainer.replay import replay_batch

    found = replay_batch(RunFolder(run_dir), step)
    if as_json:
        print(json.dumps(asdict(found)))
        return
    how = "will train on these" if found.loss is None else f"had loss {found.loss:.4f} on these"
    print(f"Step {step} {how} {len(found.samples)} sample(s). data.skip_steps={found.batch_number} passes over them.")
    for row, sample in enumerate(found.samples):
        counted = f"{sum(sample.loss_mask):,} of {len(sample.tokens):,} tokens count in the loss"
        print(printable(f"\n[{row}] {sample.source}, from token {sample.position:,}, epoch {sample.epoch}; {counted}"))
        print(
            textwrap.indent(
                printable(" ".join(map(str, sample.tokens)) if sample.text is None else sample.text), "  | "
            )
        )
