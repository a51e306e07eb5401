import resource
import signal

from meshwright.runlog.log_file import LogFile


def test_lines_that_met_a_full_disk_arrive_later_whole_and_in_order(tmp_path):
    log, limits = LogFile(tmp_path / "log.jsonl"), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (30, limits[1]))
    try:
        for step in range(1, 6):
            log.append({"step": step})
        written = log.path.stat().st_size
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    log.append({"step": 6})
    assert (written, [record["step"] for record in log.records()]) == (30, [1, 2, 3, 4, 5, 6])
