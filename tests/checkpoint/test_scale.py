"""A rank reads about what it needs, and the manifest stays small. `pytest -s` shows the figures."""

import os
import shutil

import numpy as np
import pytest

from benchmarks import large_manifest
from meshwright.checkpoint.directory import checkpoint_dir
from meshwright.checkpoint.manifest import KINDS, NAME
from meshwright.checkpoint.reader import Checkpoint
from meshwright.models.families import parse_config
from meshwright.spec.layout import Layout
from meshwright.spec.params import whole_box
from tests.checkpoint.saved import TINY, boxes_of, save

# One layer of Llama 3.2 1B. The three kinds are stored alike, so the weights stand for all.
WIDE = TINY | {
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 8192,
    "vocab_size": 2048,
}
SAVED_ON = Layout(tp=2, dp=4)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    checkpoints, random = checkpoint_dir(tmp_path_factory.mktemp("wide")), np.random.default_rng(0)
    # Overlapping views of one short array: no two rows are alike, and they take no memory.
    line = random.random(2**15, dtype=np.float32)
    tensors = {
        (KINDS[0], name): np.lib.stride_tricks.sliding_window_view(line[start:], whole_box(shape).shape[1])[: shape[0]]
        for start, (name, shape) in enumerate(parse_config(WIDE, "test").shapes.items())
    }
    save(checkpoints, 1, SAVED_ON, WIDE, tensors)
    yield checkpoints.folder(1), tensors
    shutil.rmtree(checkpoints.path)


@pytest.mark.parametrize(
    ("layout", "bound"),
    [
        (SAVED_ON, 1.01),
        (Layout(), 1.01),
        (Layout(tp=2, dp=3), 1.15),
        (Layout(dp=8), 1.2),
        (Layout(tp=4, dp=2), 1.15),
        (Layout(tp=8), 1.2),
        (Layout(tp=3, dp=2), 1.5),
    ],
    ids=lambda value: f"tp={value.tp} dp={value.dp}" if isinstance(value, Layout) else "",
)
def test_a_rank_reads_about_what_it_needs(wide, monkeypatch, layout, bound):
    (folder, tensors), sizes, ratios = wide, [], []

    def pread(descriptor, size, offset, real=os.pread):
        sizes.append(size)
        return real(descriptor, size, offset)

    monkeypatch.setattr(os, "pread", pread)
    for rank in range(layout.devices):
        sizes[:], needed, checkpoint = [(folder / NAME).stat().st_size], 0, Checkpoint(folder)
        checkpoint.check_headers(rank, layout.devices)
        for name, box in boxes_of(checkpoint.model, layout, rank, saving=False):
            whole = tensors["weight", name]
            for band in box.bands(2**22):
                assert np.array_equal(checkpoint.read("weight", name, band), whole[band.within(whole_box(whole.shape))])
            needed += 4 * box.size
        ratios.append(sum(sizes) / needed)
    print(
        f"\ntp={layout.tp} dp={layout.dp}: read/needed is {np.mean(ratios):.3f} on average, {max(ratios):.3f} at most"
    )
    assert 1 <= min(ratios) <= max(ratios) <= bound


def test_the_manifest_of_16384_ranks_is_small_and_leads_a_rank_to_few_files(tmp_path):
    assert (tmp_path / NAME).write_bytes(large_manifest.build_manifest()) < 2.5 * 2**20
    manifest = Checkpoint(tmp_path).manifest
    assert len(manifest.files) == 16_384
    # Its own, and the one with the first copy of the norms' weights.
    assert set(large_manifest.files_opened(manifest, large_manifest.SAVED_ON)) == {1, 2}
    for layout in large_manifest.OTHERS:
        assert max(large_manifest.files_opened(manifest, layout)) <= 32
