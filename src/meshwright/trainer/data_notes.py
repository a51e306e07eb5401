"""What an attempt says of its data: the epochs, the files passed over, and whatever may not be meant."""

import bisect
from collections.abc import Iterator

import numpy as np

from meshwright.config.values import step_range
from meshwright.data.chat.conversation import CHAT_TEXT_FIELDS
from meshwright.data.chat.packing import Packing
from meshwright.data.corpus import Corpus
from meshwright.data.read.formats import note_on_repeats, origin_of
from meshwright.data.sample.state import TokenizerName
from meshwright.runlog.events import Event
from meshwright.trainer.admission import sampled_files
from meshwright.trainer.job import Job
from meshwright.trainer.resume import Start
from meshwright.watch.finding import Finding

_SEARCHED_TOKENS = 2**24


def notes_on_data(job: Job, start: Start, last_start: Event | None) -> Iterator[Finding]:
    yield from _epochs(job, start)
    yield from _skips(job, start)
    for corpus in job.corpora:
        yield from (Finding.of("data", note) for note in corpus.notes)
        yield from _doubts(job, corpus)
        yield from _packing(job, corpus, corpus.packing) if corpus.packing else ()
    yield from _chat_settings(job)
    yield from _types(job)
    yield from _samples(job, last_start if start.step else None)
    for warning in dict.fromkeys(
        each for corpus in job.corpora if corpus.manifest for each in corpus.manifest.warnings
    ):
        yield Finding("tokenizer", "warning", warning)
    if note := note_on_repeats(file for source in job.samples.sources for file in source.corpus.files):
        yield Finding("data", "warning", note)
    if job.validation:
        yield from _leaks(*([source.corpus for source in mixture.sources] for mixture in (job.samples, job.validation)))


def _packing(job: Job, corpus: Corpus, packing: Packing) -> Iterator[Finding]:
    room, counted = packing.samples * (job.seq_len + 1), int(packing.counted.sum())
    message = (
        f"{corpus.source}: {packing.conversations:,} conversation(s) in {packing.samples:,} sample(s), of which "
        f"{1 - packing.tokens / room:.0%} is padding. {counted:,} of their {packing.tokens:,} tokens count in the loss."
    )
    if not packing.rules.shares_samples:
        message += " Each has a sample of its own, because this model cannot keep two apart."
    if corpus.chat and corpus.chat.splitting:
        message += " Their text is split into words as transformers splits it, which is not what tokenizer.json says."
    if corpus.chat and corpus.chat.today:
        message += f" The chat template takes {corpus.chat.today} for today's date."
    yield Finding("data", "info", message)
    if packing.cut or packing.left_out:
        what = f"{packing.left_out:,} are left out"
        if packing.rules.cuts:
            what = f"{packing.cut:,} are cut, and {what} because the cut would leave no answer"
        message = (
            f"{corpus.source}: {packing.cut + packing.left_out:,} of {packing.conversations + packing.left_out:,} "
            f"conversations are too long for data.seq_len={job.seq_len}. With data.too_long="
            f"{job.config.data.too_long}, {what}. That loses {packing.counted_lost:,} of the assistant's "
            f"{counted + packing.counted_lost:,} tokens. The longest needs data.seq_len={packing.longest - 1}."
        )
        yield Finding("data", "warning", message)
    if packing.samples < packing.rules.fewest_samples:
        message = (
            f"{corpus.source} has fewer conversations than train.global_batch={packing.rules.fewest_samples}, "
            "so a step trains on some more than once."
        )
        yield Finding("data", "warning", message)


def _chat_settings(job: Job) -> Iterator[Finding]:
    data, raw = job.config.data, [corpus for corpus in job.corpora if corpus.text_stamps]
    is_all_chat = all(corpus.chat for corpus in job.corpora)
    if is_all_chat and data.document_mask:
        yield Finding("data", "warning", "data.document_mask has no effect: conversations never see each other.")
    if is_all_chat and data.text_field not in CHAT_TEXT_FIELDS:
        message = f"data.text_field={data.text_field} has no effect: the data is read as conversations."
        yield Finding("data", "warning", message)
    if data.ignore_fields and not any(corpus.chat for corpus in raw):
        yield Finding("data", "warning", "data.ignore_fields has no effect: the conversations are already prepared.")


def _types(job: Job) -> Iterator[Finding]:
    bare = {corpus.source: shard for corpus in job.corpora for shard in corpus.shards if shard.is_bare}
    for source, shard in bare.items():
        yield Finding(
            "data", "info", f"{source} has no header, and is read as data.token_dtype={np.dtype(shard.dtype)}."
        )
    if job.config.data.token_dtype and not bare:
        yield Finding("data", "warning", "data.token_dtype has no effect: the type of every file is on record.")


def _samples(job: Job, last_start: Event | None) -> Iterator[Finding]:
    before, now = last_start.details.get("sampled_files", {}) if last_start else {}, sampled_files(job)
    for corpus in job.corpora:
        if before.get(corpus.fingerprint) not in (None, now.get(corpus.fingerprint)):
            message = (
                f"The files of {corpus.source} were written or copied since the last attempt. Their length and a "
                "sample of their tokens are the same, and an edit between the samples would not show."
            )
            yield Finding("data", "warning", message)


def _leaks(trained_on: list[Corpus], held_out: list[Corpus]) -> Iterator[Finding]:
    fingerprints = {corpus.scan.fingerprint for corpus in trained_on}
    origins = {origin_of(file) for corpus in trained_on for file in corpus.files}
    for corpus in held_out:
        shared = next((file for file in corpus.files if origin_of(file) in origins), None)
        if leaked := corpus.source if corpus.scan.fingerprint in fingerprints else shared:
            yield Finding("data", "warning", f"The validation data {leaked} is also trained on.")


def _epochs(job: Job, start: Start) -> Iterator[Finding]:
    mixture = start.stream.samples
    counts = mixture.counts(start.stream.position_after(job.config.train.steps))
    for source, weight, count in zip(mixture.sources, mixture.weights, counts, strict=True):
        share = f"{100 * weight / sum(mixture.weights):.3g}% of the samples, " if len(counts) > 1 else ""
        epochs = f"{float(f'{count / source.per_epoch:.3g}'):,g} {'more ' * bool(source.place.legs)}epochs"
        unused = "" if count or source.place.legs else " The run ends before its first turn."
        tokens = (source.corpus.packing or source.corpus).tokens
        message = f"{source.corpus.source}: {share}{epochs} of {tokens:,} tokens.{unused}"
        yield Finding("data", "warning" if unused else "info", message)


def _skips(job: Job, start: Start) -> Iterator[Finding]:
    first, last = (start.stream.batch_number(step) for step in (start.step, job.config.train.steps))
    for text in job.config.data.skip_steps:
        if step_range(text).start > last:
            yield Finding("skip", "warning", f"data.skip_steps has {text}, and the run ends before it.")
        elif step_range(text).stop - 1 > first:
            ahead = range(start.step + 1, job.config.train.steps + 1)
            step = ahead[bisect.bisect_left(ahead, step_range(text).start, key=start.stream.batch_number)]
            yield Finding("skip", "info", f"Step {step} passes over the batches numbered {text}. Later ones move up.")


def _doubts(job: Job, corpus: Corpus) -> Iterator[Finding]:
    made_with = corpus.manifest.tokenizer_fingerprint if corpus.manifest else None
    is_old = corpus.manifest and not corpus.manifest.tokenizer_content
    known_as = TokenizerName.read(job.tokenizer.fingerprint if job.tokenizer else None).fingerprint
    if job.tokenizer and is_old and job.tokenizer.plain_fingerprint == made_with != known_as:
        message = (
            f"An earlier release prepared {corpus.source}, and did not apply all that tokenizer_config.json says, "
            "such as add_bos_token. For that, prepare it again."
        )
        yield Finding("tokenizer", "warning", message)
    if made_with and not job.tokenizer:
        message = f"The trained model will have no tokenizer. Set data.tokenizer to the one that made {corpus.source}."
        yield Finding("data", "warning", message)
    if job.tokenizer and corpus.scan.highest.id >= job.tokenizer.vocab_size:
        message = (
            f"{corpus.source} has the id {corpus.scan.highest.id}, and the tokenizer {job.config.data.tokenizer} has "
            f"only {job.tokenizer.vocab_size}. If another tokenizer made the ids, set data.tokenizer."
        )
        yield Finding("data", "warning", message)
    if corpus.scan.is_sampled and corpus.manifest and corpus.manifest.vocab_size > corpus.vocab_size:
        message = (
            f"The tokenizer of {corpus.source} has {corpus.manifest.vocab_size:,} ids, and the model "
            f"{corpus.vocab_size:,}. The run stops at the first batch with one of the others, if there is any. "
            f"To give them rows, begin with model.config.vocab_size={corpus.manifest.vocab_size}."
        )
        yield Finding("data", "warning", message)
    searched = min(corpus.tokens, _SEARCHED_TOKENS)
    end_id = job.end_id if job.config.data.document_mask and not corpus.manifest else None
    if end_id is not None and not corpus.holds(end_id, among_first=searched):
        message = (
            f"The end token {end_id} is not among the first {searched:,} tokens of {corpus.source}, so "
            "data.document_mask finds no documents there. If another token ends them, set data.end_id."
        )
        yield Finding("data", "warning", message)
