import sys
from types import SimpleNamespace

import pytest

from meshwright.cli.main import main
from meshwright.runlog.folder import RunFolder


@pytest.fixture
def run(tmp_path):
    return RunFolder(tmp_path / "run")


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs a command in this process."""

    def command(*words, status=0):
        monkeypatch.setattr(sys, "argv", ["meshwright", *map(str, words)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        assert stop.value.code == status, out + err
        return SimpleNamespace(out=out, err=err)

    return command
