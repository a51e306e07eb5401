"""Run folders written by hand, and pages read as a browser would parse them."""

import json
from dataclasses import asdict
from html.parser import HTMLParser

import meshwright
from meshwright import RunConfig
from meshwright.cli.report import report

FOUR_WAYS = ("layout.tp=2", "layout.cp=2", "layout.pp=2", "layout.dp=2", "layout.micro_batch=1")


def plan(*words, cluster="dgx-h100"):
    base = ("model.source=llama3-8b", "data.seq_len=8192", "train.global_batch=16", *FOUR_WAYS)
    return meshwright.plan(RunConfig.load(None, *base, *words), cluster)


def event(time, kind, severity="info", message="Something happened.", **details):
    return {"time": time, "kind": kind, "severity": severity, "message": message, **details}


def steps(count):
    same = {"grad_norm": 1.0, "step_time_s": 2.0, "tokens_per_s": 500.0, "mfu": 0.4, "peak_memory_bytes": 3 * 2**30}
    return [{"step": step, "loss": 2 + 1 / step, **same} for step in range(1, count + 1)]


def write_run(folder, metrics=(), events=(), planned=None):
    folder.mkdir(exist_ok=True)
    (folder / "run.toml").write_text("[train]\nsteps = 20\n")
    for name, lines in (("metrics", metrics), ("events", events)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    if planned:
        (folder / "plan.json").write_text(json.dumps({"version": 1, **asdict(planned)}))
    return folder


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.html, self.tags, self.attributes, self._words = html, set(), [], []
        self.feed(html)
        self.text = " ".join(" ".join(self._words).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_endtag(self, tag):
        if tag == "head":
            self._words = []
        if tag == "header":
            self.verdict = " ".join(" ".join(self._words).split())

    def handle_data(self, data):
        self._words.append(data)


def page_of(folder):
    report([folder])
    return Page((folder / "report.html").read_text())
