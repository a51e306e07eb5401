"""The record of how far a run has read its data."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field

Natural = Annotated[int, Field(ge=0, lt=2**63)]
Spans = tuple[tuple[Natural, Natural], ...]


@dataclass(frozen=True)
class Leg:
    """The part of an epoch that was read with one length and one seed."""

    seq_len: int
    seed: int
    cursor: int
    """Of its order, it has drawn those before this index that share no token with a sample of an earlier leg."""


@dataclass(frozen=True)
class Place:
    """How far a source has been read."""

    epoch: int = 0
    legs: tuple[Leg, ...] = ()


class TokenizerName(NamedTuple):
    """How a run knows all that turns its records into ids. Only a run with conversations has the last two parts."""

    fingerprint: str
    templates: str = ""
    """A digest of the chat templates."""
    today: str = ""
    """Such as 20250131, for a template that prints the date."""

    @classmethod
    def read(cls, name: str | None) -> Self:
        return cls(*(name or "").split("_", 2))

    def __str__(self) -> str:
        return "_".join(filter(None, self))


class DataState(BaseModel):
    """The data of a run after some step, as checkpoints and `start` events record it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    position: Natural
    """The samples that have been drawn or passed over since the sources or their weights last changed."""
    fingerprint: str
    tokens: Natural
    tokenizer: Annotated[str, Field(pattern=r"^\w{1,64}$")] | None
    """Its `TokenizerName`."""
    seq_len: Annotated[Natural, Field(ge=1)]
    proportions: Annotated[str, Field(pattern=r"^[1-9]\d*(:[1-9]\d*)*$")] = "1"
    """Of a mixture's sources."""
    document_mask: bool = False
    end_id: Natural | None = None
    """Only with the mask, for without it the end token is like any other."""
    places: dict[str, Place] | None = None
    """Of each source, by its fingerprint. Versions 1 and 2 of the checkpoint have none."""
    skipped: Spans = ()
    """The first and the last number of each run of batches that was passed over."""
    aliases: dict[str, str] | None = None
    """By the fingerprint of its sample, the other one that a long source has had in this run. None means that each
    has the fingerprint of all its tokens, as in versions 1 and 2."""
    reads_cards: bool = True
    """Whether files such as a README.md count as data, as they did in versions 1 and 2."""
