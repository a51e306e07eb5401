"""A name that is a local folder or a repository on the Hugging Face hub."""

import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from meshwright.errors import InputError

_QUIET_S = 2.0
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def is_hub_name(source: str) -> bool:
    return bool(_HUB_NAME.fullmatch(source)) and not Path(source).exists()


def locate_folder(source: str, patterns: Sequence[str]) -> Path:
    """`source` as a local folder. For a hub name, the files that match `patterns` are downloaded first."""
    if not is_hub_name(source):
        folder = Path(os.path.expanduser(source))  # noqa: PTH111
        if not folder.is_dir():
            raise InputError(f"{source} is neither a folder nor a hub name such as HuggingFaceTB/SmolLM2-135M.")
        return folder

    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class LateBar(tqdm):
        """Files that are found in the cache are done before it shows."""

        def __init__(self, *args: Any, **keys: Any) -> None:
            self._show_at = time.monotonic() + _QUIET_S
            super().__init__(*args, **keys | {"delay": _QUIET_S})  # type: ignore[no-untyped-call]

        def refresh(self, *args: Any, **keys: Any) -> None:
            if time.monotonic() >= self._show_at:
                super().refresh(*args, **keys)

    try:
        return Path(snapshot_download(source, allow_patterns=list(patterns), tqdm_class=LateBar))
    except Exception as error:  # The hub client raises the errors of whichever HTTP library it is built on.
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise InputError(
            f"{source} is not a local folder, and the Hugging Face hub did not serve it ({reason}). "
            "Check the name, log in with `hf auth login` if the model is gated, or give a folder."
        ) from error
