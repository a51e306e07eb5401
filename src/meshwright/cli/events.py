import json

from meshwright.runlog.folder import RunFolder
from meshwright.storage.files import place


def events(run_dir: str) -> None:
    """Print a run's events as JSON lines, from a folder or from an object store."""
    folder = RunFolder(place(run_dir))
    if not folder.lock.path.exists():
        folder.saved_steps()
    for record in folder.events.records():
        print(json.dumps(record))
