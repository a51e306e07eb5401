"""Callbacks as a user would write them."""

import torch


class SaveWeights:
    def after_step(self, run):
        run.log("doubled_loss", 2 * run.metrics["loss"])
        if run.step == run.steps:
            torch.save(dict(run.weights()), run.run_dir / "gathered.pt")


class StopAt2:
    def after_step(self, run):
        if run.step == 2:
            run.stop()


class FailAt2:
    def after_step(self, run):
        first = next(iter(run.weights().values()))
        run.log("ratio", float(first.sum()) / (run.step - 2))


class OverwriteLoss:
    def after_step(self, run):
        run.log("loss", 0.0)


class ReadLate:
    earlier = None

    def after_step(self, run):
        self.earlier = dict(self.earlier) if self.earlier else run.weights()


class NeedsArguments(StopAt2):
    def __init__(self, patience):
        self.patience = patience


def not_a_class(run):
    run.stop()
