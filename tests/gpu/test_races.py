"""Waits that the tests take out of the real program. The emulated card must notice each."""

from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch

from meshwright.comm.group import Pending
from meshwright.comm.ledger import Stopwatch
from meshwright.ops.staging import HostCopies
from meshwright.spec.layout import Layout
from tests.card import nccl, streams
from tests.card.streams import Race
from tests.support.cases import Case, random_steps

pytestmark = pytest.mark.gpu


def _race_in_two_steps(device, case, unwaited):
    """The bytes of an exchange of that kind still arrive, as they mostly would on a card. Only the order is lost."""
    wait = Pending.wait

    def forgetful(pending):
        is_skipped = pending._exchange and str(pending._exchange.traffic) == unwaited
        with patch.object(nccl.Work, "wait", lambda work: work.transport.wait()) if is_skipped else nullcontext():
            return wait(pending)

    races = []
    with patch.object(Pending, "wait", forgetful), patch.object(streams, "report", races.append):
        mesh, trainer = case.build(device)
        for step in (1, 2):
            trainer.step(case.batch(mesh, step)).loss.item()
    return races[:1]


@pytest.mark.parametrize(
    ("layout", "unwaited"),
    [
        (Layout(tp=2), "all_gather of layers over tp"),
        (Layout(tp=2), "reduce_scatter of layers over tp"),
        (Layout(cp=2, zero=0), "send of kv over cp"),
        (Layout(cp=2, zero=0), "send of kv gradients over cp"),
        (Layout(pp=2), "receive of activations over pp"),
        (Layout(pp=2), "receive of gradients over pp"),
        (Layout(dp=2, zero=0), "all_reduce of gradients over data"),
        (Layout(dp=2, zero=1), "all_gather of weights over data"),
        (Layout(dp=2, zero=2), "reduce_scatter of gradients over data"),
        (Layout(dp=2, zero=3), "all_gather of weights over data"),
    ],
    ids=str,
)
def test_an_exchange_that_is_not_waited_for(emulated_ranks, model_folder, layout, unwaited):
    case = Case(model_folder("llama", num_hidden_layers=2), layout, random_steps(batch=2))
    races = [race for own in emulated_ranks.run(2, _race_in_two_steps, case, unwaited) for race in own]
    assert races
    assert all("does not wait for" in race and "NCCL stream" in race for race in races)


def test_the_same_steps_with_every_wait_have_no_race(emulated_ranks, model_folder):
    case = Case(model_folder("llama", num_hidden_layers=2), Layout(tp=2), random_steps(batch=2))
    assert emulated_ranks.run(2, _race_in_two_steps, case, None) == [[], []]


@pytest.fixture
def staged(emulated):
    state = torch.ones(64, device="cuda")
    return state, HostCopies([state], state.device)


def test_a_checkpoint_s_copy_with_its_three_waits(staged):
    state, copies = staged
    copies.start()
    copies.before_sources_change()
    state += 1
    assert copies.copies[0].isnan().all(), "the host has not waited yet"
    copies.wait()
    assert copies.copies[0].tolist() == [1] * 64


def test_a_copy_that_does_not_wait_for_the_update(staged):
    with patch.object(streams.Stream, "wait_stream"), pytest.raises(Race, match=r"copy at staging\.py.*wait for ones"):
        staged[1].start()


def test_an_update_that_does_not_wait_for_the_copy(staged):
    state, copies = staged
    copies.start()
    with pytest.raises(Race, match=r"does not wait for copy at staging\.py"):
        state += 1


def test_a_time_that_is_read_before_the_host_has_waited(emulated):
    stopwatch = Stopwatch()
    with stopwatch.running(torch.device("cuda")), stopwatch.timing("step"):
        torch.ones(1, device="cuda")
    with pytest.raises(Race, match="has not waited"):
        stopwatch.take()()
