"""What a user should know about the data before the first step."""

from collections.abc import Iterator

from meshwright.data.corpus import Corpus
from meshwright.data.discover import note_on_repeats, origin_of
from meshwright.trainer.job import Job
from meshwright.trainer.resume import Start
from meshwright.watch.finding import Finding

_SEARCHED_TOKENS = 2**24


def notes_on_data(job: Job, start: Start) -> Iterator[Finding]:
    yield from _epochs(job, start)
    for mixture in filter(None, (job.samples, job.validation)):
        for source in mixture.sources:
            yield from _doubts(job, source.corpus)
    if note := note_on_repeats(file for source in job.samples.sources for file in source.corpus.files):
        yield Finding("data", "warning", note)
    if job.validation:
        yield from _leaks(*([source.corpus for source in mixture.sources] for mixture in (job.samples, job.validation)))


def _leaks(trained_on: list[Corpus], held_out: list[Corpus]) -> Iterator[Finding]:
    fingerprints = {corpus.fingerprint for corpus in trained_on}
    origins = {origin_of(file) for corpus in trained_on for file in corpus.files}
    for corpus in held_out:
        shared = next((file for file in corpus.files if origin_of(file) in origins), None)
        if leaked := corpus.source if corpus.fingerprint in fingerprints else shared:
            yield Finding("data", "warning", f"The validation data {leaked} is also trained on.")


def _epochs(job: Job, start: Start) -> Iterator[Finding]:
    mixture, train = job.samples, job.config.train
    counts = mixture.counts(start.position + (train.steps - start.step) * train.global_batch)
    for source, weight, count in zip(mixture.sources, mixture.weights, counts, strict=True):
        share = f"{100 * weight / sum(mixture.weights):.3g}% of the samples, " if len(counts) > 1 else ""
        epochs = f"{float(f'{count / source.per_epoch:.3g}'):,g} epochs of {source.corpus.tokens:,} tokens"
        unused = "" if count else " The run ends before its first turn."
        yield Finding("data", "warning" if unused else "info", f"{source.corpus.source}: {share}{epochs}.{unused}")


def _doubts(job: Job, corpus: Corpus) -> Iterator[Finding]:
    if corpus.tokenizer_fingerprint and not job.tokenizer:
        message = f"The trained model will have no tokenizer. Set data.tokenizer to the one that made {corpus.source}."
        yield Finding("data", "warning", message)
    if job.tokenizer and corpus.scan.highest.id >= job.tokenizer.vocab_size:
        message = (
            f"{corpus.source} has the id {corpus.scan.highest.id}, and the tokenizer {job.config.data.tokenizer} has "
            f"only {job.tokenizer.vocab_size}. If another tokenizer made the ids, set data.tokenizer."
        )
        yield Finding("data", "warning", message)
    searched = min(corpus.tokens, _SEARCHED_TOKENS)
    end_id = job.end_id if job.config.data.document_mask and corpus.end_id is None else None
    if end_id is not None and not corpus.holds(end_id, among_first=searched):
        message = (
            f"The end token {end_id} is not among the first {searched:,} tokens of {corpus.source}, so "
            "data.document_mask finds no documents there. If another token ends them, set data.end_id."
        )
        yield Finding("data", "warning", message)
