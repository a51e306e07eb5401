"""The cards, indices and caches that tools leave beside their data, and that are no part of it."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from meshwright.config.files import read_json_object
from meshwright.data.read import remote
from meshwright.data.read.formats import COMPRESSIONS, Format, known_format
from meshwright.errors import InputError
from meshwright.notices import Note
from meshwright.storage.files import Place, common_folder, name_within


def _names(patterns: str) -> Callable[[Place], object]:
    pattern = re.compile("|".join(patterns.split()), re.IGNORECASE)
    return lambda path: pattern.fullmatch(path.name)


_is_mask = _names(r".*\.ds\.loss  (.*_)?(labels?|masks?)(_part)?(_\d+)?\.npy")
# By line: datasets; Spark and Dask; datatrove; Megatron; NeMo; OLMo; nanoGPT; Axolotl; anyone's; pictures.
_is_index = _names(
    r"""
    dataset_(infos?|dict)\.json  dummy_data\.zip.*  cache-[0-9a-f]{8,}(_\d+_of_\d+)?\.arrow
    _SUCCESS  _(common_)?metadata  _(started|committed)_\d+  .*\.crc  .*_\$folder\$
    .*\.ds\.(index|metadata)
    .*_indexmap_.*\.npy  [0-9a-f]{32}-.*-description\.txt  [0-9a-f]{32}\.dsc
    .*\.idx\.info  .*\.(jsonl?|tar)\.idx
    dataset_statistics\.(json|txt)
    meta\.pkl
    datasets_(prep\.lock|ready\.flag)  process_counter\.txt
    (.*[-_.])?(idx|index|indices|offsets|lengths)\.npy  CACHEDIR\.TAG  Thumbs\.db  desktop\.ini
    .*\.(png|jpe?g|gif|webp|ico)
    """
)
_TOOL_FOLDERS = {"__pycache__", "__MACOSX", "_temporary", "dataset-common"}
# Each is a tool's only beside the other name: datatrove's, the hub cache's and Dolma's.
_FOLDERS_BESIDE = {
    **dict.fromkeys(("logs", "completions", "stats", "slurm_logs"), "executor.json"),
    **dict.fromkeys(("blobs", "refs", "trees"), "snapshots"),
    "attributes": "documents",
}
_is_card = _names(
    r"""
    README([-_.][\w.-]+)?\.(md|rst|txt)  (README|LICEN[CS]E|COPYING|CHANGELOG|CONTRIBUTING)(\.(md|rst|txt))?
    (?-i:(LICEN[CS]E|NOTICE|CITATION|AUTHORS|TERMS|USE_POLICY|CODE_OF_CONDUCT|DATA(SET|SHEET)?_?CARD)([-_.][\w.-]+)?)
    (.*_)?(MD5|SHA\d+)SUMS?(\.txt)?
    """
)
# Among text files these may be the corpus. Beside records or token ids they made it, or describe it.
_is_tooling = _names(
    r"""
    .*\.(py|sh|slurm|ipynb|ya?ml|toml|log|lock|md5|sha\d+|svg|pdf|pik)  tmp\w{8}  requirements\.txt  checksums?\.txt
    nohup\.out  slurm-[\d_]+\.out  wget-log(\.\d+)?  (.*-)?merges\.txt  tokenizer\.model
    """
)
_is_script = _names(r".*\.(py|sh|ipynb)")
_is_description = _names(
    r"""
    (.*[-_.])?(meta|metadata|manifest|stats|statistics|info|index|config|vocab)\.json
    (croissant|package|executor|ranks_to_run|tokenizer|special_tokens_map|added_tokens)\.json
    """
)
_is_unfinished = _names(r".*\.(incomplete|crdownload|aria2)  .*\.(jsonl?|parquet|arrow|csv|gz|zst|npy|bin|ds)\.part")
_HELD_OUT = re.compile(r"(?i)(?<![a-z])(val|valid|validation|test|dev|eval)(?![a-z])")
_TRAINING = re.compile(r"(?i)(?<![a-z])train(ing)?(?![a-z])")
_MOST_SHOWN = 8
_FEW_SCRIPTS = 3
_DOWNLOADS = ".cache/huggingface/download"


class Selection(NamedTuple):
    data: list[Place]
    passed_over: list[Place]

    def notes(self, source: str) -> Iterator[Note]:
        """What was passed over, and what was read and may not be meant."""
        if not self.data:
            return
        root = common_folder((*self.data, *self.passed_over))

        def listed(files: Sequence[Place]) -> str:
            shown = ", ".join(str(name_within(root, file)) for file in files[:_MOST_SHOWN])
            return shown + f" and {len(files) - _MOST_SHOWN:,} more" * (len(files) > _MOST_SHOWN)

        if self.passed_over:
            # One of each kind comes first, so that a thousand indices do not hide a card.
            firsts = {re.sub(r"\d+", "", file.name): file for file in reversed(self.passed_over)}.values()
            files = [*dict.fromkeys([*sorted(firsts), *self.passed_over])]
            yield Note(f"{source}: passed over {len(files):,} file(s) that are no data: {listed(files)}.")
        if masks := [file for file in self.passed_over if _is_mask(file)]:
            yield Note(f"{source}: the loss masks in {listed(masks)} are not applied, so every token counts.", True)
        # `hf download` keeps its own in a hidden folder.
        tops = (root, root.parent) if isinstance(root, Path) else ()
        hidden = (file for top in tops for file in (top / _DOWNLOADS).glob("**/*.incomplete"))
        if unfinished := next(filter(_is_unfinished, self.passed_over), None) or next(hidden, None):
            yield Note(f"{source} may lack some data: {unfinished} is left of a download that has not finished.", True)
        texts = [file for file in self.data if not known_format(file)]
        if texts and len(texts) < len(self.data) and _size(texts) < _size(self.data) / 2:
            message = f"{source} is mostly records, and its text is read too: {listed(texts)}. A glob leaves that out."
            yield Note(message, True)
        start = len(f"{root}/".replace("//", "/"))
        names = {file: str(file.absolute())[start:] for file in self.data if known_format(file)}
        held_out = [file for file, name in names.items() if _HELD_OUT.search(name) and not _TRAINING.search(name)]
        if held_out and any(map(_TRAINING.search, names.values())):
            yield Note(
                f"{source} holds several splits, and all are read, {listed(held_out)} too. "
                "For one split, name its files with a glob, or its folder.",
                True,
            )


def select_data(files: Sequence[Place], are_named: bool = False) -> Selection:
    """Of files that `are_named` one by one, only indices and caches are no data.

    The files of a source that has no other kind, such as `*.yaml`, are data too.
    """
    folders: dict[Place, list[Place]] = defaultdict(list)
    for file in files:
        folders[file.parent].append(file)
    root = common_folder(files)
    rest = [
        file
        for folder, held in folders.items()
        if not _is_a_tools(root, name_within(root, folder))
        for file in _without_caches(folder, held)
        if not (_is_index(file) or _is_mask(file) or _is_unfinished(file))
    ]
    kept = set(rest if are_named else _without_cards(rest, root))
    if not kept and len({file.suffix for file in files}) > 1:
        raise InputError(
            f"{root} holds no data, only files such as {files[0].name}. A data set's script is never run. "
            "To train on these files, name them with a glob of one suffix."
        )
    kept = kept or set(files)
    return Selection([file for file in files if file in kept], [file for file in files if file not in kept])


def _without_cards(files: list[Place], root: Place) -> list[Place]:
    # Among other .json files, nothing tells a description from data.
    if any(file.suffix != ".json" for file in files if not (_is_card(file) or _is_tooling(file))):
        files = [file for file in files if not _is_description(file)]
    if _is_a_data_set(files) or any(_is_the_hubs_card(file) for file in files if file.absolute().parent == root):
        others = [file for file in files if not (_is_card(file) or _is_tooling(file) or file.parent.name == "urls")]
        return _without_originals(others)
    # Further down in a corpus of text, a README is a document like any other.
    return [file for file in files if not (_is_card(file) and file.absolute().parent == root)]


def _is_a_data_set(files: Sequence[Place]) -> bool:
    """Records, token ids, or .txt files with the script that made them; and not code that has some of those."""
    held = [file for file in files if known_format(file)]
    texts = [file for file in files if not (known_format(file) or _is_card(file))]
    if not held:
        others = [file for file in texts if file.suffix != ".txt"]
        return 0 < len(others) <= _FEW_SCRIPTS and len(others) < len(texts) and all(map(_is_script, others))
    has_ids = any(known_format(file) is Format.IDS for file in held)
    return has_ids or len(texts) <= _FEW_SCRIPTS or _size(texts) <= _size(held)


def _is_the_hubs_card(file: Place) -> bool:
    """It begins with a header of YAML."""
    if file.name != "README.md":
        return False
    with file.open("rb") as card:
        return card.read(3) == b"---"


def _size(files: Sequence[Place]) -> int:
    known = remote.listed(files)
    return sum((known.get(file) or file.stat()).st_size for file in files)


def _is_a_tools(root: Place, folder: Path) -> bool:
    if "_delta_log" in folder.parts:
        raise InputError(
            f"{root} holds a Delta table, whose folder also keeps deleted rows. Save the table as plain Parquet."
        )
    return any(
        each.name in _TOOL_FOLDERS
        or (each.name in _FOLDERS_BESIDE and (root / each.parent / _FOLDERS_BESIDE[each.name]).exists())
        for each in (folder, *folder.parents)
    )


def _without_caches(folder: Place, files: list[Place]) -> list[Place]:
    if any(file.name.endswith("_shuffled.ds") for file in files):
        # datatrove deletes these once it has shuffled them, unless it is killed first.
        return [file for file in files if not file.name.endswith("_unshuffled.ds")]
    if not ((state := folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()):
        return files
    # In a folder from `save_to_disk`, it lists the data.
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


def _without_originals(files: list[Place]) -> list[Place]:
    """Beside `web_text_document.bin`, `web.jsonl` is the text that it was made from. Dolma's `.csv.gz` lists it."""
    others = {file for file in files if known_format(file) is not Format.IDS}
    if not others or len(others) == len(files):
        return files
    ids = [file for file in files if file not in others]
    stems = {(file.parent, file.name[: cut.start()]) for file in ids for cut in re.finditer(r"[._]", file.name)}
    stems |= {(folder, "input") for folder, stem in stems if stem == "train"}
    return [file for file in files if file not in others or (file.parent, _stem(file)) not in stems]


def _stem(file: Place) -> str:
    return Path(file.stem).stem if file.suffix.lower() in COMPRESSIONS else file.stem
