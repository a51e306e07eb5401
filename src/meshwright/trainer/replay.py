"""`batch`: a step's samples, read again in one process from what the attempt's `start` event recorded."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from meshwright.config.data_sources import sources_of
from meshwright.config.settings import RunConfig
from meshwright.data.chat.encoder import ChatOptions
from meshwright.data.sample.mixture import Mixture
from meshwright.data.sample.samples import Samples, digest
from meshwright.data.sample.state import DataState
from meshwright.data.sample.stream import Stream
from meshwright.data.tokenize.base import Tokenizer
from meshwright.errors import InputError
from meshwright.runlog.events import Event, latest
from meshwright.runlog.folder import RunFolder
from meshwright.trainer.job_chat import date_of_run, packing_rules
from meshwright.trainer.job_data import open_corpora, open_tokenizer, weights_of
from meshwright.trainer.past import Saved, newest_readable


@dataclass(frozen=True)
class Stretch:
    """Consecutive tokens that all count in the loss, or of which none does."""

    text: str
    counted: bool


@dataclass(frozen=True)
class PackedConversation:
    number: int
    """Of its record in the source, from 1."""
    start: int
    stop: int
    """It is the sample's tokens[start:stop]."""
    stretches: list[Stretch]


@dataclass(frozen=True)
class Sample:
    source: str
    position: int
    """Of its first token in the source."""
    epoch: int
    """Of the source, from 1."""
    tokens: list[int]
    """Without the padding after its conversations."""
    text: str | None
    """None for a run without a tokenizer."""
    loss_mask: list[int]
    """For each token, 1 if the loss counts its prediction. Nothing predicts the first."""
    conversations: list[PackedConversation]
    """Text has none."""


@dataclass(frozen=True)
class Replayed:
    step: int
    batch_number: int
    """As data.skip_steps counts."""
    batch_digest: str
    loss: float | None
    """None for a step that is yet to come."""
    samples: list[Sample]


def replay_batch(folder: RunFolder, step: int) -> Replayed:
    start = _attempt_of(folder, step)
    # An earlier release recorded only the last attempt's settings, and the position after each step.
    config = RunConfig(**start.details.get("settings") or folder.stored_settings())
    state = DataState.model_validate(start.details["data"]) if "data" in start.details else None
    line: Mapping[str, Any] = {}
    for each in folder.metrics.records():
        line = each if each["step"] <= step else line
    if step > config.train.steps:
        raise InputError(f"The run in {folder.path} ends at train.steps={config.train.steps}, before step {step}.")
    tokenizer = _tokenizer(folder, config, state)
    mixture = _mixture(folder, config, state, tokenizer)
    stream = Stream.of(config, mixture)
    if state:
        stream = stream.resumed(start.step, state, state.places or {})
    elif line:
        stream = replace(
            stream, step=line["step"], position=line.get("data_position", line["step"] * stream.global_batch)
        )
    positions, mixture, is_done = stream.positions(step), stream.samples, line.get("step") == step
    found = f"{digest(mixture.read(positions), 0):016x}"
    if (state and state.fingerprint != mixture.fingerprint) or (is_done and line["batch_digest"] != found):
        names = ", ".join(source.corpus.source for source in mixture.sources)
        doubt = "" if state else " Or its settings have changed since: the release that trained it kept no record."
        raise InputError(f"{names} no longer holds the tokens that it had for step {step}. Put the data back.{doubt}")
    samples = {
        row: _sample(mixture.sources[index], position, tokenizer)
        for index, own in mixture.locate(positions).items()
        for row, position in own.items()
    }
    in_order = [samples[row] for row in sorted(samples)]
    return Replayed(step, stream.batch_number(step), found, line["loss"] if is_done else None, in_order)


def _mixture(folder: RunFolder, config: RunConfig, state: DataState | None, tokenizer: Tokenizer | None) -> Mixture:
    data, load = config.data, lambda: tokenizer or open_tokenizer("bytes", config.data.end_id)
    sources, seq_len = sources_of(data.train or ()), data.seq_len or 0
    # The run's copy of its tokenizer has the template that it was given.
    has_copy = state and state.tokenizer and folder.tokenizer(state.tokenizer).is_dir()
    chat = ChatOptions(None if has_copy else data.chat_template, data.ignore_fields, lambda: date_of_run(None, state))
    corpora = open_corpora(
        data, sources, load, chat, state.aliases if state else None, reads_cards=not state or state.reads_cards
    )
    # Whether conversations share a sample depends on the model, which is not opened here. The fingerprint tells.
    for shares_samples in (True, False):
        rules = packing_rules(data, seq_len, config.train.global_batch if len(sources) == 1 else 1, shares_samples)
        mixture = Mixture([corpus.packed(rules) for corpus in corpora], weights_of(sources), seq_len, config.train.seed)
        if not state or mixture.fingerprint == state.fingerprint:
            break
    return mixture


def _sample(source: Samples, position: int, tokenizer: Tokenizer | None) -> Sample:
    rows, number = source.read_rows([position], None), int(source.ids([position])[0])
    ids, mask, first = rows.tokens[0].tolist(), rows.counted[0].astype(int).tolist(), number * source.seq_len
    contents = source.corpus.packing.contents(number) if source.corpus.packing else []
    if contents:
        (_, span, _), (_, _, last) = contents[0], contents[-1]
        ids, mask, first = ids[: last.stop], mask[: last.stop], span.start

    def stretches(place: slice) -> Iterator[Stretch]:
        for counts, pairs in groupby(zip(mask[place], ids[place], strict=True), key=lambda pair: pair[0]):
            own = [token for _, token in pairs]
            yield Stretch((tokenizer and tokenizer.decode(own)) or " ".join(map(str, own)), bool(counts))

    conversations = [
        PackedConversation(n + 1, place.start, place.stop, [*stretches(place)]) for n, _, place in contents
    ]
    epoch, text = source.place_after(position + 1).epoch + 1, tokenizer.decode(ids) if tokenizer else None
    return Sample(source.corpus.source, first, epoch, ids, text, mask, conversations)


def _attempt_of(folder: RunFolder, step: int) -> Event:
    """The start of the last attempt that began before that step."""
    folder.saved_steps()
    events = folder.read_events()
    if start := latest([event for event in events if event.step < step], "start"):
        return start
    parent = f" Ask its parent, {branch.details.get('parent')}." if (branch := latest(events, "branch")) else ""
    raise InputError(f"No attempt in {folder.path} began before step {step}.{parent}")


def _tokenizer(folder: RunFolder, config: RunConfig, state: DataState | None) -> Tokenizer | None:
    if not (name := config.data.tokenizer):
        return None
    if state:
        known_as = state.tokenizer
    else:
        known_as = Saved.read(path).manifest.state.data.tokenizer if (path := newest_readable(folder)) else None
    return open_tokenizer(folder.tokenizer_source(known_as, name), config.data.end_id, folder, known_as)
