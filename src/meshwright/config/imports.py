"""The user's own code, which a setting names as `package.module:name`."""

import pkgutil
import sys
import traceback
from pathlib import Path
from typing import Any

from meshwright.errors import InputError

_PACKAGE, _STDLIB = Path(__file__).parents[1], Path(pkgutil.__file__).parent


def import_named(setting: str, name: str, folder: str) -> Any:
    """`folder` is where the command was given. It is searched last, so that it hides no installed package."""
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:  # The module's own code may raise anything.
        raise InputError(f"{setting}={name} cannot be imported: {describe_error(error)}.") from error
    if not callable(found):
        raise InputError(f"{setting}={name} is a {type(found).__name__}. Name a function or a class.")
    return found


def describe_error(error: BaseException) -> str:
    """Its type, the first line of its text, and where it was raised."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not _is_ours(frame.filename)]
    where = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '').rstrip('.')[:300]}{where}"


def _is_ours(filename: str) -> bool:
    """Whether a file is Meshwright's, Python's or torch's, where a line would tell the user nothing."""
    path = Path(filename)
    return filename.startswith("<") or "torch" in path.parts or path.parent == _STDLIB or path.is_relative_to(_PACKAGE)
