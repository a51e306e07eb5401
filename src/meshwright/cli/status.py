import json
import time
from dataclasses import asdict

from meshwright.cli.arguments import AsJson
from meshwright.cli.tables import printable
from meshwright.config.units import format_duration
from meshwright.runlog.folder import RunFolder
from meshwright.runlog.status import read_status
from meshwright.storage.files import place


def status(run_dir: str, as_json: AsJson = False) -> None:
    """Say whether a run is running, stalled, stopped, failed or finished, and what is wrong with it."""
    found = read_status(RunFolder(place(run_dir)))
    if as_json:
        print(json.dumps(asdict(found), indent=2))
        return
    figures = [f"{found.state} at step {found.step:,}" + (f" of {found.steps:,}" if found.steps else "")]
    figures += [
        f"{name} {loss:.4f}" for name, loss in (("loss", found.loss), ("val loss", found.val_loss)) if loss is not None
    ]
    figures += [f"ETA {format_duration(found.eta_s)}"] if found.eta_s and found.state == "running" else []
    lines = [", ".join(figures), *filter(None, [found.reason])]
    if save := found.last_save:
        age = f", {format_duration(max(0, time.time() - save['time']))} ago" if save["time"] else ""
        lines.append(f"The last save is of step {save['step']:,}{age}.")
    else:
        lines.append("There is no checkpoint.")
    lines += ["{severity}: {kind} at step {step:,}: {message}".format(**warning) for warning in found.warnings]
    print(printable("\n".join(lines)))
