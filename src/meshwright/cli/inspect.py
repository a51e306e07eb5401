import json
from dataclasses import asdict
from pathlib import Path

import typer

from meshwright.cli.arguments import AsJson
from meshwright.config.settings import AXES
from meshwright.config.units import format_bytes
from meshwright.errors import CHECK_FAILED
from meshwright.storage.files import place


def inspect(run_dir: str, as_json: AsJson = False) -> None:
    """List a run's checkpoints and verify every byte of them."""
    from meshwright.runlog.folder import RunFolder
    from meshwright.trainer.inspection import inspect_checkpoints

    found = inspect_checkpoints(RunFolder(place(run_dir)))
    if as_json:
        print(json.dumps({"checkpoints": [asdict(checkpoint) for checkpoint in found]}, indent=2))
    elif not found:
        print(f"{run_dir} has no checkpoint yet.")
    else:
        for checkpoint in found:
            if checkpoint.layout is None:
                verdict = "DAMAGED" if checkpoint.damaged else "UNSUPPORTED"
                print(f"{Path(checkpoint.path).name}  {verdict}  {checkpoint.error}")
            else:
                layout = " ".join(f"{axis}={checkpoint.layout[axis]}" for axis in AXES)
                layout += "" if (ep := checkpoint.layout.get("ep")) in (None, 1) else f" ep={ep}"
                size = f"{format_bytes(checkpoint.bytes or 0)} in {checkpoint.files} file(s)"
                print(f"{Path(checkpoint.path).name}  ok  {size}, saved at {layout}")
    if not all(checkpoint.ok for checkpoint in found):
        raise typer.Exit(CHECK_FAILED)
