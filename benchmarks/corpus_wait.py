"""The wait before step 1 on a token corpus: measured at two sizes ten times apart, and at 30 TB.

    python benchmarks/corpus_wait.py FOLDER [--gib 2] [--file-mib 1024]

It times the data's part of a start: listing the files, their headers, the scan and the first batch. The first rank
does so with an empty cache, and any other finds that rank's results there. "Whole command" is `meshwright train` for
one step of a tiny model. The two smaller corpora are real bytes, dropped from the page cache. The third has real files
with holes in them, so it measures the cost of their number, and not of a disk that large.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from meshwright.data.corpus import open_corpus
from meshwright.data.prepare.scan import scan_whole
from meshwright.data.sample.mixture import Mixture
from meshwright.data.tokenize.base import ByteTokenizer

VOCAB, SEQ_LEN, BATCH = 128_256, 8192, 8
TARGET_BYTES = 30 * 10**12
REPEATS = 3


def write_corpus(folder: Path, size: int, file_bytes: int, is_hollow: bool) -> int:
    """Headerless uint32, as OLMo keeps it. Returns the number of files."""
    folder.mkdir()
    block = np.random.default_rng(0).integers(0, VOCAB, 2**10 if is_hollow else 2**24, dtype="<u4").tobytes()
    for number in range(count := -(-size // file_bytes)):
        with (folder / f"part-{number:06d}.npy").open("wb") as file:
            for _ in range(1 if is_hollow else -(-file_bytes // len(block))):
                file.write(block)
            file.truncate(file_bytes)
    os.sync()
    return count


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def opening_s(folder: Path, cache: Path, hashes_all: bool = False) -> float:
    drop_from_page_cache(folder)
    begun = time.perf_counter()
    corpus = open_corpus(str(folder), ByteTokenizer, cache, token_dtype="uint32")
    if hashes_all:
        scan_whole(corpus.shards, cache)
    Mixture([corpus.fitted(VOCAB, SEQ_LEN, BATCH)], None, SEQ_LEN, seed=0).read(range(BATCH))
    return time.perf_counter() - begun


def command_s(folder: Path, scratch: Path) -> float:
    drop_from_page_cache(folder)
    settings = (
        f"model.source=tiny model.config.vocab_size={VOCAB} data.token_dtype=uint32 data.seq_len=16 train.steps=1"
    )
    places = f"data.train={folder}", f"data.cache_dir={scratch / 'cache'}", f"run.dir={scratch / 'run'}"
    command = [
        sys.executable,
        "-m",
        "meshwright",
        "train",
        *settings.split(),
        *places,
        "run.device=cpu",
        "train.compile=false",
    ]
    begun = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - begun


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="on the file system to measure, with room for ten times --gib")
    parser.add_argument("--gib", type=float, default=2)
    parser.add_argument("--file-mib", type=int, default=1024)
    parser.add_argument("--hollow-bytes", type=float, default=TARGET_BYTES)
    given = parser.parse_args()
    small = int(given.gib * 2**30)
    print(
        "| Corpus | Files | First rank | Any other | Whole command | Hashing every token |" + "\n" + "| --- " * 6 + "|"
    )
    for size, is_hollow in ((small, False), (10 * small, False), (int(given.hollow_bytes), True)):
        with tempfile.TemporaryDirectory(dir=given.folder) as name:
            scratch = Path(name)
            files = write_corpus(folder := scratch / "corpus", size, given.file_mib * 2**20, is_hollow)
            caches = [scratch / f"cache-{number}" for number in range(REPEATS)]
            times = [statistics.median(opening_s(folder, cache) for cache in caches) for _ in ("first", "other")]
            times += [command_s(folder, scratch)] + ([] if is_hollow else [opening_s(folder, caches[0], True)])
            cells = [f"{size / 1e9:,.1f} GB{', hollow' * is_hollow}", f"{files:,}", *(f"{s:.2f} s" for s in times)]
            print(f"| {' | '.join(cells + ['not run'] * is_hollow)} |", flush=True)


if __name__ == "__main__":
    main()
