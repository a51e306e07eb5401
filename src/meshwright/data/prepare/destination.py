"""`prepare` into a folder of the user's choice, where nothing that is not its own may be overwritten."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from meshwright.data.chat.conversation import CHAT_TEXT_FIELDS, READ_AS_TEXT, holds_conversations
from meshwright.data.chat.encoder import ChatEncoder, ChatOptions
from meshwright.data.prepare.prepared import JOURNAL, Manifest, damaged, is_prepared, read_index, read_prepared
from meshwright.data.prepare.preparing import Preparation, date_of_work
from meshwright.data.prepare.scan import scan_whole
from meshwright.data.read.companions import select_data
from meshwright.data.read.formats import find_files, format_of, note_on_repeats
from meshwright.data.read.hub import local_source
from meshwright.data.read.remote import on_this_machine
from meshwright.data.tokenize.loading import load_tokenizer
from meshwright.errors import InputError
from meshwright.notices import tell
from meshwright.storage.cache import cache_root
from meshwright.storage.files import Place
from meshwright.storage.objects import is_url

_LOCK = ".lock"


def prepare_folder(
    inputs: Sequence[str],
    tokenizer: str,
    text_field: str,
    out: Path,
    end_id: int | None = None,
    chat_template: str | None = None,
    ignore_fields: Sequence[str] = (),
) -> Manifest:
    try:
        _check_usable(out)
        found = [(source, find_files(local_source(source), apart_from=out)) for source in inputs]
        files = on_this_machine(_select_inputs(found), cache_root(None))
        loaded, chat = load_tokenizer(tokenizer, end_id), None
        if holds_conversations(files, text_field):
            chat = ChatEncoder(loaded, ChatOptions(chat_template, ignore_fields, lambda: date_of_work(out)))
            if text_field not in CHAT_TEXT_FIELDS:
                tell(f"warning: --text-field has no effect: {files[0]} has no `{text_field}`, and holds conversations.")
        elif chat_template or ignore_fields:
            raise InputError(f"--chat-template and --ignore-fields have no effect: {files[0]} {READ_AS_TEXT}")
        preparation = Preparation(files, loaded, text_field, chat)

        def as_first_released() -> Preparation:
            every = [file for _, held in found for file in held if isinstance(file, Path)]
            return Preparation(every, load_tokenizer(tokenizer, end_id, loaded.plain_fingerprint), text_field)

        out.mkdir(parents=True, exist_ok=True)
        with FileLock(out / _LOCK, blocking=False):
            if is_prepared(out):
                manifest = _check_is_the_same(out, preparation, as_first_released)
            else:
                counts = Counter(format_of(file).value for file in files)
                tell(f"Reading {' and '.join(f'{count:,} {name}' for name, count in counts.items())} file(s).")
                manifest = preparation.write(out, as_first_released)
            (out / _LOCK).unlink()
        return manifest
    except Timeout as error:
        raise InputError(
            f"Another `meshwright prepare` is writing to {out}. Wait for it, or choose another --out."
        ) from error
    except OSError as error:
        raise InputError(
            f"Cannot write to {out}: {error.strerror}. Mend that, and the same command goes on."
        ) from error


def _check_usable(out: Path) -> None:
    if is_url(str(out)):
        raise InputError(
            "--out must be a folder on this machine. Upload it afterwards, and give its URL as data.train."
        )
    if not out.exists() or is_prepared(out) or (out / JOURNAL).exists():
        return
    if not out.is_dir():
        raise InputError(f"--out {out} is a file. Give a new or empty folder.")
    if other := next((path for path in out.iterdir() if not path.name.startswith((".", "lost+found"))), None):
        raise InputError(f"--out {out} already holds other files, such as {other.name}. Give a new or empty folder.")


def _select_inputs(found: Sequence[tuple[str, list[Place]]]) -> list[Place]:
    """Each folder and glob is judged alone. Single files are judged together, for a shell may have expanded `set/*`."""
    named = [files[0] for source, files in found if files == [Path(source).expanduser()]]
    selections = [(source, select_data(files)) for source, files in found if files != [Path(source).expanduser()]]
    selections += [("The files named", select_data(named, are_named=True))] if named else []
    for source, selection in selections:
        for remark in selection.notes(source):
            tell(str(remark))
    data = {file for _, selection in selections for file in selection.data}
    files = [file for _, held in found for file in held if file in data]
    for file in files:
        if format_of(file).holds_ids:
            raise InputError(
                f"{file} holds token ids, which need no preparing. "
                "Give it to data.train as it is, or leave it out with a glob such as 'corpus/**/*.jsonl'."
            )
    if note := note_on_repeats(files):
        tell(f"warning: {note}")
    return files


def _check_is_the_same(out: Path, preparation: Preparation, as_first_released: Callable[[], Preparation]) -> Manifest:
    manifest, shards = read_prepared(out, cache_root(None))
    is_the_same = manifest.inputs == preparation.key
    if not is_the_same and not manifest.tokenizer_content and manifest.inputs == as_first_released().key:
        tell(
            f"warning: An earlier release prepared {out}. It read cards as data, and did not apply all that "
            "tokenizer_config.json says. The folder stays as it is; for today's tokens, choose another --out."
        )
    elif not is_the_same:
        raise InputError(
            f"{out} is already prepared, from other or since changed files, or with another tokenizer, end token, "
            "text field or chat template. Delete it, or choose another --out."
        )
    # No GPU waits here, so every token is checked.
    if not shards or scan_whole(shards, cache_root(None)).fingerprint != manifest.fingerprint:
        raise damaged(out)
    if manifest.chat:
        read_index(out, manifest.chat)
    (out / JOURNAL).unlink(missing_ok=True)
    tell(f"{out} is already prepared from these files.")
    return manifest
