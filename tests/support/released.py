"""The runs that commit ad0ccc9 saved. NEVER REGENERATE THEM: they stand for what is on users' disks."""

import json
import shutil
from pathlib import Path

from tests.checkpoint.saved import reseal


def copy_released(name, folder):
    """tests/fixtures/NAME-v1, as if it had been made in that folder and not in /data/NAME."""
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / f"{name}-v1", folder, dirs_exist_ok=True)

    def moved(text):
        return text.replace(f"/data/{name}", str(folder))

    def move(manifest):
        manifest["state"]["settings"] = json.loads(moved(json.dumps(manifest["state"]["settings"])))

    reseal(next(folder.glob("run/checkpoints/step-*")), move)
    (folder / "run/run.toml").write_text(moved((folder / "run/run.toml").read_text()))
    return folder
