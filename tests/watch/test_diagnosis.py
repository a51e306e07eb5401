"""Who is blamed when a rank is silent. tests/launch/test_restarts.py freezes real ranks."""

import pytest

from meshwright.watch.heartbeat import Heartbeat, diagnose


def beat(rank, number, entered, waiting_on):
    exchanges = {"tp 0": (entered, "all_gather of layers over tp")}
    return Heartbeat(number, False, exchanges, waiting_on, "batch.py:7 (read)", ("host", 1, rank))


@pytest.mark.parametrize(
    ("silent_entered", "live_waits_on", "blame"),
    [
        (9, None, "Rank 1 has been stuck for 12 s at batch.py:7 (read). It never entered the all_gather"),
        (9, "tp 0", "Rank 0 has given no sign of life"),
        (5, None, "Rank 0 has given no sign of life"),
        (4, None, "Rank 0 has given no sign of life for 12 s. It never entered the all_gather"),
    ],
)
def test_a_silent_rank_is_the_victim_only_if_it_is_ahead_of_one_that_waits_for_nobody(
    silent_entered, live_waits_on, blame
):
    earlier, later = ([beat(0, 3, silent_entered, None), beat(1, number, 5, live_waits_on)] for number in (7, 10))
    hang = diagnose(earlier, later, 12)
    assert hang.message.startswith(blame)
    assert hang.frozen_processes == [("host", 1, 0)]
