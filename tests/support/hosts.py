"""Ranks that believe they are on several hosts."""

from contextlib import ExitStack

from tests.support.program import MESHWRIGHT, Program, planted, srun_tasks

# A process's host is whatever this variable says. Each rank notes down its tensor group from where it really is.
_SITE = "import socket\nsocket.gethostname = lambda: os.environ['HOST']\n"
_NOTE = "open(f\"{os.environ['NOTES']}/{rank}\", 'w').write(f\"{os.environ['HOST']} {trainer._mesh.tp.ranks}\")"


def on_hosts(tmp_path, hosts, *words, status=0):
    env = planted(tmp_path, _NOTE) | {"NOTES": str(tmp_path)}
    with (tmp_path / "sitecustomize.py").open("a") as file:
        file.write(_SITE)
    with ExitStack() as stack:
        tasks = zip(srun_tasks(len(hosts)), hosts, strict=True)
        programs = [
            stack.enter_context(Program(*MESHWRIGHT, *words, env=env | task | {"HOST": h})) for task, h in tasks
        ]
        return [program.finish(status) for program in programs]
