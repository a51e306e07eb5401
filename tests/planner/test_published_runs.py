import csv

import pytest

from benchmarks import published_fit, published_runs
from benchmarks.published_rows import describe
from meshwright.planner import constants
from meshwright.planner.timing import step_time

# Korthikanti et al. 2022, "Reducing Activation Recomputation in Large Transformer Models", Tables 3 and 5.
GPT_175B = {
    "id": "175B",
    "source": "korthikanti2022",
    "framework": "megatron-lm",
    "arch": "gpt",
    "status": "ok",
    "gpu": "A100-80GB",
    "gpus": "64",
    "gpus_per_node": "8",
    "inter_node_gbit_per_node": "1600",
    "dtype": "fp16",
    "layers": "96",
    "hidden": "12288",
    "ffn": "49152",
    "heads": "96",
    "vocab": "51200",
    "seq_len": "2048",
    "global_batch": "64",
    "micro_batch": "1",
    "tp": "8",
    "pp": "8",
    "dp": "1",
    "virtual_stages": "3",
    "zero": "0",
    "sequence_parallel": "false",
    "recompute": "full",
    "flash_attention": "false",
    "step_time_s": "18.13",
}
SELECTIVE = GPT_175B | {"id": "sel", "sequence_parallel": "true", "recompute": "selective", "step_time_s": "13.75"}


def run_script(tmp_path, rows):
    runs, out = tmp_path / "runs.csv", tmp_path / "out.csv"
    with runs.open("w", newline="") as file:
        writer = csv.DictWriter(file, GPT_175B)
        writer.writeheader()
        writer.writerows(rows)
    published_runs.main([str(runs), "--predictions", str(out)])
    with out.open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("row", [GPT_175B, SELECTIVE], ids=["full", "selective"])
def test_gpt_175b(row):
    assert abs(published_runs.predict(row).error) < 0.036


def test_the_published_mfu_follows_from_the_published_time():
    assert describe(SELECTIVE).mfu(13.75) == pytest.approx(0.514, abs=0.002)


def test_every_row_is_predicted_and_only_measured_ones_are_scored(tmp_path, capsys):
    blank = GPT_175B | {"id": "blank", "step_time_s": ""}
    failed = GPT_175B | {"id": "failed", "status": "oom", "recompute": "none"}
    predictions = run_script(tmp_path, [GPT_175B, blank, failed])
    assert [list(row) for row in predictions] == [["id", "step_time_s", "peak_mem_gib"]] * 3
    assert [row["id"] for row in predictions] == ["175B", "blank", "failed"]
    assert predictions[0]["step_time_s"] == predictions[1]["step_time_s"]
    assert float(predictions[0]["peak_mem_gib"]) < 80 < float(predictions[2]["peak_mem_gib"])
    assert capsys.readouterr().out.splitlines()[1].split()[:2] == ["korthikanti2022", "1"]


def test_blank_settings_get_the_fastest_that_fit():
    layout = describe(SELECTIVE | {"recompute": "", "micro_batch": "", "zero": "", "dp": ""}).layout
    assert (layout.recompute, layout.micro_batch, layout.dp) == ("selective", 1, 1)


def test_newer_gpus_and_fp8_are_faster():
    changes = [{"gpu": gpu} for gpu in ("V100-32GB", "A100-40GB", "A100", "H800", "H100", "H200", "B200", "GB200")]
    changes.append({"gpu": "GB200", "dtype": "fp8"})
    times_s = [step_time(*describe(GPT_175B | change)).step_time_s for change in changes]
    assert times_s == sorted(set(times_s), reverse=True)


def test_an_unknown_gpu_is_named_and_the_other_rows_go_on(tmp_path, capsys):
    predictions = run_script(tmp_path, [GPT_175B | {"gpu": "Abacus"}, SELECTIVE])
    assert [bool(row["step_time_s"]) for row in predictions] == [False, True]
    assert "Abacus" in capsys.readouterr().err


def test_regret_is_the_pick_s_measured_time_over_the_best():
    result = published_runs.predict(GPT_175B)
    pairs = [(1, 11), (2, 10), (3, 12), (4, 13), (5, 14)]
    sweep = [result._replace(step_time_s=predicted, measured_s=measured) for predicted, measured in pairs]
    assert published_runs.regrets(sweep) == [pytest.approx(0.1)]


def test_the_fit_reduces_the_error_and_leaves_the_constants_alone():
    samples = [(row, describe(row), float(row["step_time_s"])) for row in (GPT_175B, SELECTIVE)]
    before = dict(vars(constants)), step_time(*samples[0][1])
    fitted = published_fit.fit(samples)
    guessed_error, error = (abs(published_fit.errors(samples, v)).mean() for v in (published_fit.GUESSES, fitted))
    assert error < 0.02 < guessed_error
    assert (vars(constants), step_time(*samples[0][1])) == before
