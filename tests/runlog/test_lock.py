import errno
import fcntl
import threading

import pytest

from meshwright import InputError
from meshwright.errors import FolderLost
from meshwright.runlog import lock
from meshwright.storage import files as storage
from meshwright.storage.cache import locked
from tests.support.mishaps import failing


@pytest.fixture(params=[None, errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def run_lock(request, tmp_path, monkeypatch):
    """With flock, and with each of the errors that a file system without it gives."""
    monkeypatch.setattr(storage, "FRESH_EVERY_S", 0.02)
    monkeypatch.setattr(lock, "_FLOCK_WAIT_S", 0.1)
    with failing(fcntl, "flock", -1 if request.param else 0, request.param):
        yield lock.RunLock(tmp_path / lock.NAME)


def test_a_second_job_is_kept_out_until_the_first_has_ended(run_lock):
    with run_lock.held() as first:
        with pytest.raises(InputError, match="in use by another job"), run_lock.held():
            pass
        run_lock.check(first)
        assert run_lock.silent_for_s() is not None
    assert run_lock.silent_for_s() is None
    with run_lock.held(), pytest.raises(FolderLost, match="taken over"):
        run_lock.check(first)


def test_the_lock_of_a_job_that_died_on_another_host_runs_out(run_lock, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_S", 0.1)
    run_lock.path.write_text("token 1 another-host")
    with run_lock.held() as token:
        run_lock.check(token)
        run_lock.path.unlink()
        with pytest.raises(FolderLost, match="was removed"):
            run_lock.check(token)


def test_the_token_cache_takes_one_writer_at_a_time(run_lock, tmp_path):
    entered = threading.Event()

    def second_writer():
        with locked(tmp_path / "entry"):
            entered.set()

    with locked(tmp_path / "entry"):
        (thread := threading.Thread(target=second_writer)).start()
        assert not entered.wait(0.1)
    thread.join(10)
    assert entered.is_set()
