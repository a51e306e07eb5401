"""The page, put together. The templates escape every value, so a user's text stays text."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from meshwright.config.units import format_bytes, format_duration
from meshwright.errors import InputError
from meshwright.planner.result import PlanResult
from meshwright.runlog.report.budget import memory_rows, time_rows
from meshwright.runlog.report.comparison import compare
from meshwright.runlog.report.goodput import measure_goodput
from meshwright.runlog.report.rank_map import map_ranks
from meshwright.runlog.report.records import Run, by_kind, listed
from meshwright.runlog.report.timeline import pipeline_timeline
from meshwright.runlog.report.verdict import judge_plan, judge_run
from meshwright.spec.layout import Layout
from meshwright.storage.files import Place


def run_page(run: Run) -> str:
    # A plan has no curves, and so need not wait for matplotlib.
    from meshwright.runlog.report.curves import draw_curves

    goodput = measure_goodput(run)
    return _render(
        "run.html",
        run.plan,
        run,
        verdict=judge_run(run, goodput),
        curves=draw_curves(run) if run.step else None,
        goodput=goodput,
        events=listed(by_kind(run.events)),
    )


def comparison_page(runs: Sequence[Run], names: Sequence[str]) -> str:
    from meshwright.runlog.report.curves import draw_comparison, run_colours

    verdict, tables = compare(runs, names)
    values = {"names": names, "colours": run_colours(len(runs)), "curves": draw_comparison(runs), "tables": tables}
    return _render("comparison.html", None, None, verdict=verdict, **values)


def plan_page(plan: PlanResult) -> str:
    return _render("plan.html", plan, None, verdict=judge_plan(plan))


def write_page(page: str, path: Place) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # A file name in a message may hold bytes that are no characters.
        path.write_bytes(page.encode(errors="replace"))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another file.") from error


def _render(template: str, plan: PlanResult | None, run: Run | None, **values: Any) -> str:
    if plan:
        best = plan.layouts[0]
        keys = best.settings()
        keys["order"] = tuple(best.order.split(","))
        layout = Layout(**keys)
        timeline = pipeline_timeline(best, layout) if layout.pp > 1 else None
        values |= {"best": best, "layout": layout, "ranks": map_ranks(plan, layout), "timeline": timeline}
    templates = Environment(
        loader=PackageLoader("meshwright.runlog.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "bytes": format_bytes,
        "clip": _clip,
        "clock": _clock,
        "commas": "{:,}".format,
        "duration": format_duration,
        "percent": "{:.1%}".format,
    }
    return templates.get_template(template).render(
        plan=plan, run=run, time=time_rows(plan, run), memory=memory_rows(plan, run), **values
    )


def _clip(value: object, most: int = 1500) -> str:
    """Both ends stay, because a traceback names its cause last."""
    text = str(value)
    return text if len(text) <= most else f"{text[: most // 2]} … {text[-most // 2 :]}"


def _clock(time: float) -> str:
    with suppress(ValueError, OverflowError, OSError):
        return f"{datetime.fromtimestamp(time, UTC):%b %d %H:%M:%S}"
    return ""
