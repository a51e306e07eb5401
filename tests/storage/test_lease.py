import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from meshwright import InputError
from meshwright.errors import FolderLost
from meshwright.runlog import lock
from meshwright.storage import files


@pytest.fixture
def lease(bucket, monkeypatch):
    monkeypatch.setattr(files, "FRESH_EVERY_S", 0.05)
    monkeypatch.setattr(lock, "_LEASE_POLL_S", 0.05)
    return lock.RunLease(files.place(bucket.url) / lock.NAME)


@pytest.mark.parametrize("left", [None, b"", b"token 1 a-dead-host\n7"], ids=["new", "released", "run out"])
def test_of_jobs_that_race_exactly_one_gets_it(lease, bucket, monkeypatch, left):
    monkeypatch.setattr(lock, "LEASE_S", 2.0)
    if left is not None:
        bucket.put(lock.NAME, left)

    def claim(_):
        try:
            return held.enter_context(lease.held())
        except InputError as error:
            return error

    with ExitStack() as held, ThreadPoolExecutor(4) as threads:
        outcomes = list(threads.map(claim, range(4)))
        [token] = [each for each in outcomes if isinstance(each, str)]
        assert sum("is in use by another job" in str(each) for each in outcomes) == 3
        lease.check(token)
        assert lease.silent_for_s() is not None
    assert (bucket.get(lock.NAME), lease.silent_for_s()) == (b"", None)


def test_only_a_dead_process_of_this_very_system_frees_it_at_once(lease, bucket):
    for system, is_alive in ((socket.gethostname(), True), (lock._process_table(), False)):
        bucket.put(lock.NAME, f"token 999999999 {system}".encode())
        assert (lease.silent_for_s() is not None) == is_alive


def test_a_job_that_has_lost_it_neither_renews_nor_releases_it(lease, bucket):
    with lease.held() as token:
        bucket.put(lock.NAME, b"another 1 host")
        time.sleep(0.3)
        with pytest.raises(FolderLost, match="Another job has taken over"):
            lease.check(token)
    assert bucket.get(lock.NAME) == b"another 1 host"
