"""The cards, indices and caches that tools leave beside their data, and that are no part of it."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from meshwright.config.files import read_json_object
from meshwright.data.read.formats import Format, known_format
from meshwright.errors import InputError
from meshwright.notices import Note


def _names(patterns: str) -> Callable[[Path], object]:
    pattern = re.compile("|".join(patterns.split()), re.IGNORECASE)
    return lambda path: pattern.fullmatch(path.name)


_is_mask = _names(r".*\.ds\.loss  (.*_)?labels?_mask(_.*)?\.npy")
# In order: datasets; Spark and Dask; datatrove; Megatron and NeMo; OLMo; nanoGPT; Axolotl; file systems.
_is_index = _names(
    r"""
    dataset_(infos?|dict)\.json  dummy_data\.zip.*  cache-[0-9a-f]{8,}(_\d+_of_\d+)?\.arrow
    _SUCCESS  _(common_)?metadata  _(started|committed)_\d+  .*\.crc  .*_\$folder\$
    .*\.ds\.(index|metadata)
    .*_indexmap_.*\.npy  [0-9a-f]{32}[-_](.*(_idx|index)\.npy|.*description\.txt)  [0-9a-f]{32}\.dsc
    .*\.idx\.(npy|info)  .*\.(jsonl?|tar)\.idx
    global_indices\.npy  dataset_statistics\.(json|txt)
    meta\.pkl
    datasets_(prep\.lock|ready\.flag)  process_counter\.txt
    CACHEDIR\.TAG  Thumbs\.db  desktop\.ini
    """
)
_TOOL_FOLDERS = {"__pycache__", "__MACOSX", "_temporary", "dataset-common"}
_DATATROVE_FOLDERS = ("logs", "completions", "stats", "slurm_logs")
_is_card = _names(
    r"""
    (README|LICEN[CS]E|COPYING|NOTICE|CITATION|CHANGELOG|DATASHEET|DATA(SET)?_?CARD)([-_.][\w.-]+)?\.(md|rst|cff|bib)
    (README|LICEN[CS]E|COPYING|NOTICE|CITATION|CHANGELOG)(\.txt)?  (.*_)?(MD5|SHA\d+)SUMS?(\.txt)?
    """
)
_is_picture = _names(r".*\.(png|jpe?g|gif|webp|ico)")
# Among text files these may be the corpus. Beside records or token ids they made it, or describe it.
_is_tooling = _names(
    r"""
    .*\.(py|sh|slurm|ipynb|ya?ml|toml|log|lock|md5|sha\d+|svg|pik)  requirements\.txt  checksums?\.txt
    (meta|metadata|manifest|stats|index|config|croissant|executor|ranks_to_run)\.json
    (tokenizer|tokenizer_config|special_tokens_map|added_tokens|(.*-)?vocab)\.json  (.*-)?merges\.txt  tokenizer\.model
    """
)
_is_unfinished = _names(r".*\.(incomplete|crdownload|aria2)  .*\.(jsonl?|parquet|arrow|csv|gz|zst|npy|bin|ds)\.part")
_HELD_OUT = re.compile(r"(?i)(?<![a-z])(val|valid|validation|test|dev|eval)(?![a-z])")
_TRAINING = re.compile(r"(?i)(?<![a-z])train(ing)?(?![a-z])")
_MOST_SHOWN = 8


class Selection(NamedTuple):
    data: list[Path]
    passed_over: list[Path]

    def notes(self, source: str) -> Iterator[Note]:
        """What was passed over, and what was read and may not be meant."""
        if not self.data:
            return
        root = Path(os.path.commonpath([file.absolute().parent for file in (*self.data, *self.passed_over)]))

        def listed(files: Sequence[Path]) -> str:
            shown = ", ".join(str(file.absolute().relative_to(root)) for file in files[:_MOST_SHOWN])
            return shown + f" and {len(files) - _MOST_SHOWN:,} more" * (len(files) > _MOST_SHOWN)

        if self.passed_over:
            # One of each kind comes first, so that a thousand indices do not hide a card.
            firsts = {re.sub(r"\d+", "", file.name): file for file in reversed(self.passed_over)}.values()
            files = [*dict.fromkeys([*sorted(firsts), *self.passed_over])]
            yield Note(f"{source}: passed over {len(files):,} file(s) that are no data: {listed(files)}.")
        if masks := [file for file in self.passed_over if _is_mask(file)]:
            yield Note(f"{source}: the loss masks in {listed(masks)} are not applied, so every token counts.", True)
        start = len(f"{root}/".replace("//", "/"))
        names = {file: str(file.absolute())[start:] for file in self.data if known_format(file)}
        held_out = [file for file, name in names.items() if _HELD_OUT.search(name) and not _TRAINING.search(name)]
        if held_out and any(map(_TRAINING.search, names.values())):
            yield Note(
                f"{source} holds several splits, and all are read, {listed(held_out)} too. "
                "For one split, name its files with a glob, or its folder.",
                True,
            )


def select_data(files: Sequence[Path], named: Collection[Path] = ()) -> Selection:
    """A card that is `named` is data. So are the files of a source that has no others, such as `*.yaml`."""
    if unfinished := next(filter(_is_unfinished, files), None):
        raise InputError(f"{unfinished} is left of a download that has not finished. Finish it, or delete the file.")
    folders: dict[Path, list[Path]] = defaultdict(list)
    for file in files:
        folders[file.parent].append(file)
    depth = len(Path(os.path.commonpath([folder.absolute() for folder in folders])).parts)
    rest = [
        file
        for folder, held in folders.items()
        if not _is_a_tools(folder, folder.absolute().parts[depth:])
        for file in _without_caches(folder, held)
        if not (_is_index(file) or _is_mask(file) or _is_picture(file))
    ]
    if any(known_format(file) and not _is_tooling(file) for file in rest):
        rest = _without_originals([file for file in rest if not (_is_card(file) or _is_tooling(file))])
    else:
        # Further down in a corpus of text, a README is a document like any other.
        rest = [file for file in rest if not (_is_card(file) and len(file.absolute().parts) == depth + 1)]
    rest += [file for file in named if _is_card(file)]
    kept = {*(rest or [file for file in files if not _is_index(file)] or files)}
    return Selection([file for file in files if file in kept], [file for file in files if file not in kept])


def _is_a_tools(folder: Path, below_the_source: Sequence[str]) -> bool:
    if "_delta_log" in below_the_source:
        raise InputError(
            f"{folder} is the log of a Delta table, whose folder also keeps deleted rows. Save the table as Parquet."
        )
    is_log = below_the_source and folder.name in _DATATROVE_FOLDERS and (folder.parent / "executor.json").exists()
    return bool(is_log or _TOOL_FOLDERS.intersection(below_the_source))


def _without_caches(folder: Path, files: list[Path]) -> list[Path]:
    """In a folder from `save_to_disk`, state.json lists the data."""
    if not ((state := folder / "state.json").exists() and (folder / "dataset_info.json").exists()):
        return files
    fields = read_json_object(state)
    try:
        names = [str(entry["filename"]) for entry in fields["_data_files"]]
    except (KeyError, TypeError):
        raise InputError(f"{state} does not list its _data_files. Save the data set again.") from None
    if fields.get("_indices_data_files"):
        raise InputError(f"{state} uses only some rows of its files. Save it again, after .flatten_indices().")
    if missing := next((name for name in names if not (folder / name).exists()), None):
        raise InputError(f"{state} lists {missing}, which is missing. Copy the folder again.")
    listed = set(names)
    return [file for file in files if file.name in listed]


def _without_originals(files: list[Path]) -> list[Path]:
    """Beside `web_text_document.bin`, `web.jsonl` is the text that it was made from. Dolma's `.csv.gz` lists it."""
    others = {file for file in files if known_format(file) is not Format.IDS}
    if not others or len(others) == len(files):
        return files
    ids = [file for file in files if file not in others]
    stems = {(file.parent, file.name[: cut.start()]) for file in ids for cut in re.finditer(r"[._]", file.name)}
    stems |= {(folder, "input") for folder, stem in stems if stem == "train"}
    return [file for file in files if file not in others or (file.parent, file.name.split(".")[0]) not in stems]
