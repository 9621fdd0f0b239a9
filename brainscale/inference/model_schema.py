"""The keys of a model's config.json, and their types."""

from typing import Any, NotRequired

from pydantic import TypeAdapter, ValidationError
from typing_extensions import TypedDict  # pydantic needs it before Python 3.12

from brainscale.errors import DamagedError

# A section of a spec or a job, as JSON. It is read through its own class, which fills in later keys.
Section = dict[str, Any]


class Expectations(TypedDict):
    """How the training samples were made."""

    modality: str
    family: str
    space: str | None
    source: Section
    clean: Section
    windows: Section
    graph: Section
    float16: bool
    lengths: list[int | str | None]  # `windows.length` of each store
    others: NotRequired[list[dict[str, Section]]]  # `clean`, `windows` and `graph` of the further stores
    units: list[str]  # the keys of the spec's `units` that were set
    unit_table: NotRequired[str]


class StoredArchitecture(TypedDict):
    """What is read of an `Architecture` without building it."""

    model: str
    shape: Section
    config: Section
    mode: str
    has_encoder: bool
    fst: Section | None
    outputs: int
    objective: str | None
    task: str | None
    members: dict[str, float]
    joint_readouts: list[str]


class Config(TypedDict):
    format: str
    format_version: int
    architecture: StoredArchitecture
    checksums: dict[str, str]  # by file
    spec: Expectations
    other_modalities: list[str]  # of the further sets of units
    repetition_time: list[float] | None  # the shortest and the longest that it saw
    settings: dict[str, Any]  # of its job
    seen: dict[str, Any]  # for `membership.Seen`
    saved: NotRequired[bool]  # by `save_model`
    # Only a head has the rest.
    amplitude: NotRequired[float]  # of the arrays that an estimator fitted it on, whose cleaning is unknown
    classes: NotRequired[list[str] | None]
    positive: NotRequired[int | None]
    level: NotRequired[str]
    names: NotRequired[list[str]]  # of the outputs of a user's task
    unlabelled: NotRequired[int]
    selected_by: NotRequired[list[str]]  # the columns of its `where`
    where: NotRequired[dict[str, list[str]]]  # the conditions that identify nobody
    inherited: NotRequired[dict[str, dict[str, Any]]]
    scores: NotRequired[dict[str, Any] | None]


_CONFIG = TypeAdapter(Config)


def checked(values: Any, url: str) -> Config:
    """The same values, with any keys that are not listed here."""
    try:
        _CONFIG.validate_python(values)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise DamagedError(f"{url} is damaged at {key}: {first['msg']}. Copy the model again.") from error
    return values
