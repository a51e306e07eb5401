"""These tests run on a card where there is one, and on the emulated card of tests/card otherwise."""

import os

import pytest
import torch

from tests.card import emulated_card, libraries
from tests.support.pool import RankPool
from tests.support.program import planted

HAS_CARD = torch.cuda.is_available()


@pytest.fixture
def emulated():
    """For what only the emulation can see. It gives the count of calls to the card's libraries."""
    libraries.calls.clear()
    with emulated_card():
        yield libraries.calls


@pytest.fixture
def device(request):
    if not HAS_CARD:
        request.getfixturevalue("emulated")
    return "cuda"


@pytest.fixture
def real_device():
    if not HAS_CARD:
        pytest.skip(f"it measures a real card, and torch {torch.__version__} sees none")
    return "cuda"


@pytest.fixture(scope="session")
def emulated_ranks():
    pool = RankPool("emulated")
    yield pool
    pool.close()


@pytest.fixture(scope="module")
def ranks(request):
    if not HAS_CARD:
        yield request.getfixturevalue("emulated_ranks")
        return
    with pytest.MonkeyPatch.context() as patch:
        # Else each of 16 ranks starts a compiler process for every core.
        patch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
        pool = RankPool("cuda", timeout_s=900)
        yield pool
        pool.close()


@pytest.fixture
def on_cards(tmp_path):
    """A program's environment for that many cards, emulated unless all are here. The rest is as in `planted`."""

    def environment(count, *before_each_step, setup=""):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
        if torch.cuda.device_count() < count:
            visible = map(str, range(count))
            setup = f"from tests.card import emulated_card\n(card := emulated_card()).__enter__()\n{setup}"
        cards = {"CUDA_VISIBLE_DEVICES": ",".join(list(visible)[:count])}
        return planted(tmp_path, *before_each_step, setup=setup) | cards

    return environment
