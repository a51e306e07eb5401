"""Data sets on the Hugging Face hub, named as hf://datasets/owner/name/glob."""

import re

from meshwright.config.data_sources import names_files
from meshwright.config.files import download_from_hub, is_hub_data
from meshwright.errors import InputError

_URL = re.compile(r"hf:/+datasets/([\w.-]+/[\w.-]+)(?:@(refs/(?:convert|pr)/\w+|[^/]+))?(?:/+(.*))?")


def local_source(source: str) -> str:
    """The same path or glob in the hub's cache, once the files are there. Any other source stays as it is."""
    if not is_hub_data(source):
        return source
    if not (match := _URL.fullmatch(source)) or ".." in source.split("/"):
        raise InputError(f"{source} names no data set. Write hf://datasets/owner/name, and a path or glob after it.")
    name, revision, glob = match[1], match[2], (match[3] or "").rstrip("/")
    # In the hub's patterns, `*` also stands for a slash.
    wanted, last = glob.replace("**/", "*") or "*", glob.rpartition("/")[2]
    deeper = ["*/" * (glob.count("/") + 1) + "*"] if "**" not in glob and re.search(r"\*.*\.[a-z]\w*$", last) else []
    # A token file's type is in its index, or its metadata.
    stem = wanted.removesuffix(".bin").removesuffix(".idx")
    folder = download_from_hub(
        name,
        f"The Hugging Face hub did not serve {source}",
        repo_type="dataset",
        revision=revision,
        allow_patterns=[wanted, f"{wanted}/*", f"{stem}.bin", f"{stem}.idx", f"{wanted}.metadata"],
        ignore_patterns=deeper,
    )
    if not names_files(local := str(folder / glob)) or not any(folder.iterdir()):
        raise InputError(f"{source} matches no file of that data set. Its page on the hub lists them.")
    return local
