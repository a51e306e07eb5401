"""`meshwright prepare` against its tokenizer alone, at one and ten times a corpus; and finding a far step's batch.

python benchmarks/prepare.py [--megabytes 20] [--format jsonl.zst] [--tokenizer HuggingFaceTB/SmolLM2-135M]

The corpus is Python's standard library in documents of 200 to 8,000 characters. `prepare` is timed as a whole command,
start-up included. The tokenizer alone gets the documents from memory, and its ids are not even fetched. Linux only.
"""

import argparse
import gzip
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import tokenizers

from meshwright.config.files import locate_folder
from meshwright.data.corpus import Corpus
from meshwright.data.prepare.scan import Occurrence, Scan
from meshwright.data.prepare.writer import SHARD_TOKENS
from meshwright.data.read.shards import Shard
from meshwright.data.sample.mixture import Mixture
from meshwright.data.tokenize.folder import TOKENIZER_FILES

FORMATS = ("jsonl", "jsonl.gz", "jsonl.zst", "json", "parquet")
BATCH_DOCUMENTS = 1000


def documents(megabytes):
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text, rng, left = "".join(path.read_text(encoding="utf-8") for path in paths), random.Random(0), megabytes * 10**6
    while left > 0:
        start, length = rng.randrange(len(text) - 8000), rng.randrange(200, 8000)
        left -= length
        yield text[start : start + length]


def write_corpus(path, megabytes):
    import pyarrow.parquet
    import zstandard

    if path.suffix == ".parquet":
        return pyarrow.parquet.write_table(pyarrow.table({"text": list(documents(megabytes))}), path)
    records = [json.dumps({"id": number, "text": text}) for number, text in enumerate(documents(megabytes))]
    content = f"[{','.join(records)}]" if path.suffix == ".json" else "\n".join(records)
    pack = {".gz": lambda raw: gzip.compress(raw, 1), ".zst": zstandard.compress}.get(path.suffix, bytes)
    path.write_bytes(pack(content.encode()))


def time_tokenizer(folder, megabytes):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = list(documents(megabytes))
    began, cpu_began = time.perf_counter(), time.process_time()
    for start in range(0, len(texts), BATCH_DOCUMENTS):
        backend.encode_batch_fast(texts[start : start + BATCH_DOCUMENTS], add_special_tokens=False)
    return time.perf_counter() - began, time.process_time() - cpu_began


def time_prepare(corpus, folder, out):
    began = time.perf_counter()
    command = [sys.executable, "-m", "meshwright", "prepare", corpus, "--tokenizer", folder, "--out", out]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit("prepare failed")
    seconds, tokens = time.perf_counter() - began, json.loads((out / "manifest.json").read_text())["shards"].values()
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, sum(tokens)


def apart(function, *args):
    """In another process, because a child's peak memory counts what this one holds when it starts."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def time_lookup(weights, step, batch=1024, seq_len=8192):
    """The sources are described as `prepare` would shard them. Finding samples opens no file, so none is made."""
    corpora = []
    for number, weight in enumerate(weights):
        shards = itertools.repeat(
            Shard(Path(), SHARD_TOKENS, "<u4", 128, stamp=None), round(15e12 * weight / SHARD_TOKENS)
        )
        corpora.append(Corpus("", tuple(shards), Scan(str(number), *[Occurrence(0, 0, 0)] * 2)))
    mixture, seconds = Mixture(corpora, weights, seq_len, seed=0), []
    for first in range((step - 1) * batch, (step + 20) * batch, batch):
        began = time.perf_counter()
        for source, own in mixture.locate(range(first, first + batch)).items():
            mixture.sources[source].ids(list(own.values()))
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=20, help="of text, in the smaller corpus")
    parser.add_argument("--format", choices=FORMATS, default="jsonl.zst")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    options = parser.parse_args()
    folder, results = locate_folder(options.tokenizer, TOKENIZER_FILES), []
    for megabytes in (options.megabytes, 10 * options.megabytes):
        with tempfile.TemporaryDirectory() as scratch:
            corpus = Path(scratch, f"corpus.{options.format}")
            apart(write_corpus, corpus, megabytes)
            alone_s, alone_cpu_s = apart(time_tokenizer, folder, megabytes)
            seconds, cpu_s, peak_mib, tokens = time_prepare(corpus, folder, Path(scratch, "out"))
        results.append((seconds, peak_mib))
        print(
            f"{megabytes} MB: {seconds:.1f} s, {tokens / seconds:,.0f} tokens/s, {peak_mib:.0f} MiB. "
            f"{alone_s / seconds:.0%} of the tokenizer's own rate ({alone_cpu_s / cpu_s:.0%} by CPU time)."
        )
    print("At ten times the corpus: {:.1f}x the time, {:.2f}x the memory.".format(*map(lambda a, b: b / a, *results)))
    for weights in ([1.0], [0.5, 0.25, 0.12, 0.08, 0.05]):
        first, far = (1e3 * time_lookup(weights, step) for step in (1, 10**6))
        print(
            f"Finding 1,024 samples among 15 trillion tokens in {len(weights)} source(s): "
            f"{first:.1f} ms at step 1, {far:.1f} ms at step 1,000,000."
        )


if __name__ == "__main__":
    main()
