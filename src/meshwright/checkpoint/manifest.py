"""manifest.json: what a checkpoint holds, and in which files. docs/checkpoint-format.md specifies the format."""

import json
import re
from functools import cached_property
from itertools import chain
from typing import Annotated, Any, Literal, Self

import xxhash
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, ValidationError, field_validator, model_validator

from meshwright.data.sample.state import DataState, Natural
from meshwright.errors import InputError, MeshwrightError, RunError
from meshwright.retries import retried
from meshwright.spec.params import MOMENTS, Rule
from meshwright.spec.tuning import Adapter
from meshwright.storage.files import Place
from meshwright.storage.objects import ObjectPath

NAME = "manifest.json"
VERSION = 4
KINDS = ("weight", "exp_avg", "exp_avg_sq")
_PREFIX, _CHECKSUM_DIGITS, _SUFFIX = b'{"checksum":"', 16, b'",'
_BODY_START = len(_PREFIX) + _CHECKSUM_DIGITS + len(_SUFFIX)
_SHARD_NAME = re.compile(r"[\w.-]+\.safetensors", re.ASCII)
# Only what is looked up again. Other settings may come and go without a new version of the format.
_NEEDED_SETTINGS: dict[str, dict[str, type]] = {
    "model": {"ignore_keys": list},
    "data": {"train": object},
    "train": {"steps": int, "precision": str},
    "optimizer": {"schedule": str},
    "layout": {"tp": int, "cp": int, "pp": int, "dp": int},
}

_Positive = Annotated[int, Field(ge=1, lt=2**63)]


class DamagedCheckpoint(InputError):
    """Part of a checkpoint is missing, or is not what was written. The message names the file."""

    def __init__(self, message: str, file: object = None) -> None:
        super().__init__(message)
        self.file = file
        """The shard, where the fault is one shard's."""


def unreadable(path: object, error: OSError) -> MeshwrightError:
    """A store that refuses a request says nothing against the object, so no older checkpoint may take its place."""
    message = f"{path} cannot be read: {error.strerror}."
    is_refusal = isinstance(path, ObjectPath) and not isinstance(error, FileNotFoundError)
    return RunError(message) if is_refusal else DamagedCheckpoint(message, path)


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class RandomState(_Record):
    """Sample order and dropout are functions of this seed and of the position and the step, so there is no more."""

    seed: Natural


class RunState(_Record):
    """Everything but the tensors."""

    step: _Positive
    """Also AdamW's step count and, with the settings, the place in the learning rate's schedule."""
    data: DataState
    random: RandomState
    settings: dict[str, Any]
    config: dict[str, Any]
    """The model's config.json."""
    generation_config: dict[str, Any] | None
    origin: str | None = None
    """A fingerprint of the pretrained weights that the run began with."""
    loss: float | None = None
    """Of that step. The run's metrics have it too, which tells the run's own checkpoint from another's."""
    routing_bias: dict[str, list[FiniteFloat]] | None = None
    """Of each layer that has one, in turn, by its name in an export."""

    @field_validator("settings")
    @classmethod
    def _hold_what_is_needed(cls, settings: dict[str, Any]) -> dict[str, Any]:
        for section, keys in _NEEDED_SETTINGS.items():
            held = settings.get(section)
            for key, kind in keys.items():
                if not (isinstance(held, dict) and key in held and isinstance(held[key], kind)):
                    raise ValueError(f"{section}.{key} is missing or of the wrong type")
        if not all(isinstance(key, str) for key in settings["model"]["ignore_keys"]):
            raise ValueError("model.ignore_keys is of the wrong type")
        return settings


class FileRecord(_Record):
    name: str
    size: _Positive
    header_checksum: str
    """The header in turn holds the checksum of each tile."""

    @model_validator(mode="after")
    def _stay_inside(self) -> Self:
        if not _SHARD_NAME.fullmatch(self.name):
            raise ValueError(f"{self.name!r} points outside the checkpoint's folder, or is not a shard")
        return self


class BucketRecord(_Record):
    """Slices of parameters, row by row and end to end, cut into equal parts."""

    slices: list[tuple[str, Natural, _Positive, Natural, _Positive]]
    """Name, first row, end row, first column, end column."""
    part_size: _Positive


class GroupRecord(_Record):
    files: list[Natural]
    """Part i of each of the buckets lies in the manifest's file `files[i]`."""
    buckets: list[BucketRecord]


class StoredRecord(_Record):
    params: Annotated[tuple[str, ...], Field(min_length=1)]
    tensors: Annotated[dict[str, tuple[_Positive, ...]], Field(min_length=1)]
    converted: bool
    stacked: bool = False


class ModuleRecord(_Record):
    """What cannot be told of a wrapped module without running its code."""

    stored: list[StoredRecord]
    """The tensors of an export."""
    frozen: list[str]
    """The parameters that have no moments."""
    carried: Annotated[str, Field(pattern=r"^\w{1,64}$")] | None
    """The name of a folder under the run's `carried`, whose tensors go into an export unchanged."""
    design: str | None = None
    """For the user's own module, a digest of its layers' classes and switches."""


class FrozenRecord(_Record):
    """The frozen parameters. All checkpoints of a run share their shards, which lie in a folder beside them."""

    dtype: Annotated[str, Field(pattern="^(F32|BF16)$")]
    files: list[FileRecord]
    holders: dict[str, Natural]
    """For each parameter, the one of `files` that has all of it."""


class LoraRecord(_Record):
    rank: _Positive
    alpha: Annotated[FiniteFloat, Field(gt=0)]
    adapters: list[Adapter]
    factors: dict[str, tuple[_Positive, ...]]
    whole_modules: list[str]
    whole_tensors: dict[str, tuple[str, ...]]


class Manifest(_Record):
    version: Literal[1, 2, 3, 4]
    state: RunState
    kinds: tuple[Literal["weight"], Literal["exp_avg"], Literal["exp_avg_sq"]]
    shapes: dict[str, tuple[_Positive, ...]]
    groups: list[GroupRecord]
    files: list[FileRecord]
    module: ModuleRecord | None = None
    frozen: FrozenRecord | None = None
    muon: list[str] = []
    """The parameters that have a momentum, as `exp_avg`, and no second moment."""
    lora: LoraRecord | None = None

    @property
    def all_shapes(self) -> dict[str, tuple[int, ...]]:
        return self.shapes | (self.lora.factors if self.lora else {})

    @cached_property
    def rules(self) -> dict[str, Rule]:
        """Of the parameters that Adam does not update."""
        frozen = self.frozen.holders if self.frozen else self.module.frozen if self.module else ()
        return {**dict.fromkeys(self.muon, "muon"), **dict.fromkeys(frozen, "frozen")}

    def sealed(self) -> bytes:
        return seal(self.model_dump(exclude={k for k in ("module", "frozen", "muon", "lora") if not getattr(self, k)}))

    def kinds_of(self, name: str) -> tuple[str, ...]:
        return self.kinds[: 1 + MOMENTS[self.rules.get(name, "adam")]]

    @model_validator(mode="after")
    def _refer_only_to_listed_files(self) -> Self:
        if any(number >= len(self.files) for group in self.groups for number in group.files):
            raise ValueError("a group refers to a file that is not listed")
        if self.frozen and any(number >= len(self.frozen.files) for number in self.frozen.holders.values()):
            raise ValueError("a frozen parameter lies in a file that is not listed")
        if self.lora:
            needed = [name for each in self.lora.adapters for name in (each.a, *each.bs, *each.weights)]
            if not self.all_shapes.keys() >= {*needed, *chain(*self.lora.whole_tensors.values())}:
                raise ValueError("an adapter refers to a parameter that is not listed")
        if len({file.name for file in self.files}) < len(self.files):
            raise ValueError("a file is listed twice")
        if self.version < 3 and (self.version == 2) != (self.module is not None):
            raise ValueError("version 2 describes a module, and version 1 does not")
        if (self.version < 3) != (self.state.data.places is None):
            raise ValueError("version 3, and every later one, but no earlier one, has the places of the sources")
        if self.module and sorted(name for group in self.module.stored for name in group.params) != sorted(self.shapes):
            raise ValueError("the stored tensors do not hold each parameter once")
        return self


def seal(content: dict[str, Any]) -> bytes:
    """JSON whose first member is the checksum of all the bytes after it."""
    body = json.dumps(content, separators=(",", ":")).encode()[1:]
    return _PREFIX + xxhash.xxh3_64_hexdigest(body).encode() + _SUFFIX + body


def is_sealed(raw: bytes) -> bool:
    return raw[:_BODY_START] == _PREFIX + xxhash.xxh3_64_hexdigest(raw[_BODY_START:]).encode() + _SUFFIX


@retried
def read_manifest(folder: Place) -> Manifest:
    path = folder / NAME
    try:
        raw = path.read_bytes()
        content = json.loads(raw)
    except OSError as error:
        raise unreadable(path, error) from error
    except (ValueError, RecursionError) as error:
        raise DamagedCheckpoint(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise DamagedCheckpoint(f"{path} does not hold a JSON object.")
    content.pop("checksum", None)
    intact = is_sealed(raw)
    if intact and isinstance(version := content.get("version"), int) and version > VERSION:
        # Not damage: falling back from it would throw a newer Meshwright's work away.
        raise InputError(f"{path} has format version {version}, newer than {VERSION}. Upgrade Meshwright.")
    try:
        manifest = Manifest.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        where, what = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
        raise DamagedCheckpoint(f"{path} is incomplete or wrong at {where or 'its top'}: {what}.") from error
    if not intact:
        raise DamagedCheckpoint(f"{path} does not match its checksum.")
    return manifest
