"""Several runs side by side: their figures, and the settings in which they differ."""

import tomllib
from collections.abc import Mapping, Sequence

from meshwright.config.overrides import flatten
from meshwright.config.settings import RunConfig
from meshwright.runlog.report.goodput import measure_goodput
from meshwright.runlog.report.records import Run
from meshwright.runlog.report.verdict import Verdict, judge_run

Rows = dict[str, list[object]]
"""By label, a cell for each run."""


def compare(runs: Sequence[Run], names: Sequence[str]) -> tuple[Verdict, list[tuple[str, Rows, str]]]:
    """The top of the page, and its tables, each with what to say if it is empty."""
    verdicts = [judge_run(run, measure_goodput(run)) for run in runs]
    figures = [
        {"State": verdict.headline}
        | {figure.name: figure.value for figure in verdict.figures}
        | {
            f"Validation loss on {source}": f"{losses[-1]:.4g}"
            for source, losses in run.val_losses.items()
            if len(run.val_losses) > 1
        }
        for run, verdict in zip(runs, verdicts, strict=True)
    ]
    # A run of an earlier release lacks the later settings, and had their defaults.
    defaults = flatten(tomllib.loads(RunConfig().to_toml()))
    settings = _rows([defaults | run.settings | {"run.dir": ""} for run in runs])
    differing = {key: cells for key, cells in settings.items() if any(cell != cells[0] for cell in cells)}
    findings = [
        finding._replace(message=f"{name}: {finding.message}")
        for name, verdict in zip(names, verdicts, strict=True)
        for finding in verdict.findings
        if finding.severity != "info"
    ]
    tone = next(tone for tone in ("error", "warning", "good") if any(verdict.tone == tone for verdict in verdicts))
    tables = [("Results", _rows(figures), ""), ("Settings that differ", differing, "The settings are the same.")]
    return Verdict(tone, f"{len(runs)} runs compared", findings, []), tables


def _rows(columns: Sequence[Mapping[str, object]]) -> Rows:
    return {label: [each.get(label, "") for each in columns] for column in columns for label in column}
