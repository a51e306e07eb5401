"""What a user should know about the data before the first step."""

from collections.abc import Iterator

from meshwright.trainer.job import Job
from meshwright.trainer.resume import Start
from meshwright.watch.finding import Finding

_SEARCHED_TOKENS = 2**24


def notes_on_data(job: Job, start: Start) -> Iterator[Finding]:
    yield from _epochs(job, start)
    yield from _missing_ends(job)
    trained_on = {source.corpus.fingerprint for source in job.samples.sources}
    for source in job.validation.sources if job.validation else ():
        if source.corpus.fingerprint in trained_on:
            yield Finding("data", "warning", f"The validation data {source.corpus.source} is also trained on.")


def _epochs(job: Job, start: Start) -> Iterator[Finding]:
    mixture, train = job.samples, job.config.train
    counts = mixture.counts(start.position + (train.steps - start.step) * train.global_batch)
    for source, weight, count in zip(mixture.sources, mixture.weights, counts, strict=True):
        share = f"{100 * weight / sum(mixture.weights):.3g}% of the samples, " if len(counts) > 1 else ""
        epochs = f"{float(f'{count / source.per_epoch:.3g}'):,g} epochs of {source.corpus.tokens:,} tokens"
        unused = "" if count else " The run ends before its first turn."
        yield Finding("data", "warning" if unused else "info", f"{source.corpus.source}: {share}{epochs}.{unused}")


def _missing_ends(job: Job) -> Iterator[Finding]:
    if not job.config.data.document_mask or job.end_id is None:
        return
    for source in (*job.samples.sources, *(job.validation.sources if job.validation else ())):
        corpus, searched = source.corpus, min(source.corpus.tokens, _SEARCHED_TOKENS)
        if corpus.end_id is None and not corpus.holds(job.end_id, among_first=searched):
            message = (
                f"The end token {job.end_id} is not among the first {searched:,} tokens of {corpus.source}, so "
                "data.document_mask finds no documents there. If another token ends them, set data.end_id."
            )
            yield Finding("data", "warning", message)
