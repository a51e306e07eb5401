"""The small files that users hand us: where they are, in a folder, a store or the Hugging Face hub, and their text."""

import codecs
import json
import os
import re
import time
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from meshwright.errors import InputError
from meshwright.storage.cache import local_folder
from meshwright.storage.files import Place, place
from meshwright.storage.objects import is_url

_MOST_MIB = 64
# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_ENCODING_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def encoding_of(head: bytes) -> str:
    """The codec for a file that begins with `head`: what its byte-order mark says, else UTF-8."""
    return next((codec for mark, codec in _ENCODING_BY_MARK.items() if head.startswith(mark)), "utf-8-sig")


def read_text(path: Place) -> str:
    try:
        # In pieces, because a pipe has no size to ask for.
        with path.open("rb") as file:
            raw = b"".join(islice(iter(lambda: file.read(2**16), b""), 16 * _MOST_MIB + 1))
        if len(raw) > _MOST_MIB * 2**20:
            raise InputError(f"{path} is larger than {_MOST_MIB} MiB, too large for a file of its kind.")
        return raw.decode(encoding_of(raw)).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not valid {error.encoding} text. Save the file as UTF-8.") from error


def read_json_object(path: Place) -> dict[str, Any]:
    text = read_text(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value


_QUIET_S = 2.0
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def is_hub_name(source: str) -> bool:
    return bool(_HUB_NAME.fullmatch(source)) and not Path(source).exists()


def is_downloaded(source: str) -> bool:
    return is_hub_name(source) or is_url(source)


def is_hub_data(source: str) -> bool:
    return source.startswith("hf:/")


def locate_folder(source: str, patterns: Sequence[str]) -> Path:
    """`source` as a local folder. For a hub name or a URL, the files that match `patterns` are downloaded first."""
    if is_url(source):
        if not (remote := place(source)).is_dir():
            raise InputError(f"{source} holds no files. Give the URL of a folder.")
        return local_folder(remote, patterns)
    if not is_hub_name(source):
        folder = Path(os.path.expanduser(source))  # noqa: PTH111
        if not folder.is_dir():
            raise InputError(f"{source} is neither a folder nor a hub name such as HuggingFaceTB/SmolLM2-135M.")
        return folder
    failure = f"{source} is not a local folder, and the Hugging Face hub did not serve it"
    return download_from_hub(source, failure, allow_patterns=list(patterns))


def download_from_hub(name: str, failure: str, **choice: Any) -> Path:
    """The repository's folder in the hub's cache. `choice` goes to `snapshot_download`."""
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
        return Path(snapshot_download(name, tqdm_class=LateBar, **choice))
    except Exception as error:  # The hub client raises the errors of whichever HTTP library it is built on.
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise InputError(
            f"{failure} ({reason}). Check the name, log in with `hf auth login` if it is gated, or give a folder."
        ) from error


def absolute(path: str) -> str:
    """As run.toml has it."""
    return path if is_hub_data(path) or is_url(path) else str(Path(path).expanduser().absolute())
