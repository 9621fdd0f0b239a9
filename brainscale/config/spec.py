"""The dataset spec: which recordings, which units, and how they become samples."""

import re
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from brainscale.config.loading import Section, Text, read_yaml, resolve, validate


def _duration(value: Any) -> int | str:
    text = str(value).strip().lower()
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    if seconds := re.fullmatch(r"(-?\d*\.?\d+) ?s", text):
        return f"{float(seconds[1])}s"
    raise ValueError(f"cannot read {value!r}. Write whole time points, such as 9, or seconds, such as 22.5s.")


Duration = Annotated[int | str, BeforeValidator(_duration)]
AS_LIST = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
# `where: {included: true}`, and a number from Python, compare with a table's text.
_Word = Annotated[Text, BeforeValidator(lambda value: str(value) if isinstance(value, Real) else value)]
OneOrMore = Annotated[list[_Word], AS_LIST]


def _rate(value: Any) -> Any:
    """Hz, from `250`, `250 Hz`, or a time point's length such as `2s`."""
    text = str(value).strip().lower()
    seconds = re.fullmatch(r"(\d*\.?\d+) ?s", text)
    return 1 / float(seconds[1]) if seconds and float(seconds[1]) else text.removesuffix("hz").strip()


class Source(Section):
    """The recordings and their labels. Paths start at `root`."""

    root: Text
    """The data folder, as a path or URL."""
    recordings: Text
    """A glob. BIDS entities become columns, and so do placeholders, as in `"{site}_{subject}_rois.1D"`. Each
    file needs a subject."""
    participants: OneOrMore | None = None
    """One table or a list. A glob names tables that each hold some of the rows. Unset, `participants.tsv` if
    it exists. `50772` joins `sub-0050772`."""
    id_column: Text | list[Text] | None = None
    """The tables' id column, unless it has a usual name such as `participant_id`. Of a list, each table uses
    the first that it has."""
    subject_column: Text | None = None
    """The participants' column that names the person, where paths name only a scan. The pattern then has
    `{scan}` in place of `{subject}`, and `id_column` lists the scans."""
    missing: OneOrMore | dict[Text, OneOrMore] | None = None
    """Further codes for a missing label, as a list or by column: `{handedness: [0, unknown]}`. The usual
    ones, such as -9999 and 999, count where they lie far from a column's other values, unless its list is
    empty."""
    repetition_time: float | Text | None = Field(default=None, union_mode="left_to_right")
    """Seconds, or a column. Unset, the sidecar's, then the header's if it has a unit and is at most 30 s."""
    start_time: float | None = None
    """fMRI: the time of the first time point on the events' clock, in seconds, as after dummy scans were cut.
    Unset, the sidecar's `StartTime`, then the header's."""
    dataset: Text | None = None
    """A name, added as a column. It tells this study's subjects from another's with the same ids."""
    space: Text | None = None
    """The recordings' space, where their names have no `space-`."""
    aligned: bool | None = None
    """True skips the check that the brain in an image with no `space-` in its name lies on the units.
    It also takes an image with no orientation to be on the units' grid, if it has that grid's shape."""
    mask: Text | None = None
    """The pattern of each recording's own mask. Any column is a placeholder, `{stem}` is the recording's
    path without its extension, and `{folder}` its folder. Unset, fMRIPrep's brain mask if there is one."""
    events: Text | None = None
    """The pattern of each recording's events, written as `mask` is: a table, FSL's three-column files, SPM's
    `.mat`, MNE's `-eve.fif`, TUH's `.tse`, or a file of annotations. Unset, BIDS's `events.tsv`.
    `annotations` takes an EEG or MEG file's own, and `triggers` those on its trigger channel."""
    onsets_in: Literal["seconds", "scans"] | None = None
    """The unit of onsets and durations in the files of events. Unset, seconds, and for SPM's `.mat` the only
    one that fits the run."""
    compensation: Literal[0, 1, 2, 3] | None = None
    """CTF's MEG: the grade of gradient compensation that all recordings are brought to. Unset, they must have
    the same."""
    trigger_channel: Text | None = None
    """EEG and MEG: the channel that holds the triggers, where its type and name do not show it."""
    bad_stretches: OneOrMore | None = None
    """The labels that mark a bad stretch, which may hold `*`. Unset, those whose first word is `bad`."""
    find_gaps: bool | None = None
    """True also searches NIfTI, CIFTI and `.npy` files of more than 2²⁵ values for time points that are NaN
    or zero, which reads them twice."""
    confounds: Text | None = None
    """The pattern of each recording's confounds, written as `mask` is. It is a table, or a motion file of
    SPM, FSL or HCP. Unset, fMRIPrep's table."""
    variable: Text | None = None
    """The matrix in a `.mat` file that holds several. A struct's field is written `results.tc`."""
    transpose: bool = False
    """True for time series saved as units × time."""
    by_order: bool | None = None
    """True takes the columns of time series in the units' order, whatever names the files give them."""
    where: dict[Text, OneOrMore] = Field(default_factory=dict)
    """Conditions by column: `{task: rest, site: [NYU, KKI], age: [">= 18", "< 65"], sex: "!= M"}`. `mean_fd`
    is the mean framewise displacement in the confounds table."""
    allow_failures: NonNegativeInt = 0
    """How many recordings may fail. They are listed and left out."""


class UnitsSpec(Section):
    """What the units are. Paths start at `source.root`."""

    mask: Text | None = None
    """NIfTI: the units are this image's voxels, in the order of nilearn's maskers. `mni152` is nilearn's 2 mm
    mask."""
    voxel_size: PositiveFloat | None = None
    """With `mask`: means over coarser voxels of this many mm."""
    atlas: OneOrMore | None = None
    """The units are the parcels of this label image, `dlabel`, or pair of `label.gii`. An image's names come
    from `table`, or from a table beside it. For ready-made time series, it gives positions and systems."""
    table: Text | None = None
    """A row for each unit of ready-made time series, with its `name`, and optionally `x`, `y`, `z` and
    `system`. A file's columns are matched by name or `index`, and by order if they have neither. With a NIfTI
    `atlas`, it holds the `index` and `name` of the labels."""
    surfaces: Annotated[list[Text], Field(min_length=2, max_length=2)] | None = None
    """CIFTI and GIFTI: a left and a right mesh, which give vertices their positions."""
    channels: OneOrMore | None = None
    """EEG and MEG: a list of names, or a type (`eeg`, `meg`, `mag`, `grad`, `seeg`, `ecog`, `dbs`), which
    takes the first recording's channels of that type. Unset, the first of `meg`, `seeg`, `ecog`, `eeg` and
    `dbs` that it has. A pair such as `Fp1-F7` is derived from its two electrodes where a file lacks it."""
    montage: Text | None = None
    """The MNE montage that places electrodes. Unset, positions come from `electrodes.tsv`, else from the
    file, else from `colin27_1005`."""
    systems: Text | None = None
    """The functional systems: a label image, a `dlabel`, or a table of `name` and `system`. Schaefer's and
    Yeo's names are understood, also as parcel names. Other units are clustered by position."""

    @model_validator(mode="after")
    def _one_definition(self) -> Self:
        if self.mask and (self.atlas or self.table):
            raise ValueError("mask makes voxels the units, so atlas and table cannot apply. Keep one.")
        if self.voxel_size and not self.mask:
            raise ValueError("voxel_size needs a mask. Add one.")
        return self


class Clean(Section):
    """fMRI gets nilearn's result, and EEG and MEG are filtered and resampled by MNE."""

    detrend: bool = True
    """Removes the mean and the linear trend."""
    standardize: Literal["unit", "recording", True, False] = True
    """`unit` scales each unit, and `recording` has one scale per channel type, which keeps the units'
    relative amplitudes. True is `unit` for fMRI and `recording` for EEG and MEG."""
    high_pass: PositiveFloat | None = None
    """Removes what is slower than this, in Hz."""
    low_pass: PositiveFloat | None = None
    """Removes what is faster than this, in Hz."""
    notch: Annotated[list[PositiveFloat], AS_LIST] | None = None
    """EEG and MEG: the frequency to remove in Hz, or a list. `[]` tells a model that none needs removing."""
    confounds: OneOrMore | None = None
    """fMRI: a list of columns, which may hold `*`, or nilearn's `simple`, `scrubbing` or `compcor`.
    Non-steady-state and scrubbed volumes are dropped. `[]` tells a model that they are removed already."""
    smooth: PositiveFloat | None = None
    """Volumes: the full width at half maximum, in mm."""
    reference: OneOrMore | None = None
    """EEG: `average`, or channel names."""
    resample: Annotated[PositiveFloat, BeforeValidator(_rate)] | None = None
    """Hz, or a repetition time such as `2s`. It cannot be combined with scrubbed volumes."""

    @field_validator("standardize", mode="before")
    @classmethod
    def _switch(cls, value: Any) -> Any:
        words = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
        return words.get(str(value).lower(), value)

    @model_validator(mode="after")
    def _band(self) -> Self:
        if self.high_pass and self.low_pass and self.high_pass >= self.low_pass:
            raise ValueError("high_pass must be below low_pass. Both are in Hz.")
        return self


class Windows(Section):
    """How recordings are cut into samples. Times are time points after resampling, or seconds such as
    `5s`."""

    length: Duration | None = None
    """The length of a window. Unset, the whole recording or the event's duration."""
    stride: Duration | None = None
    """From one window to the next. Unset, `length`."""
    delay: Duration = 0
    """From an onset, or from the recording's start, to the first window. Interval labels shift with it. At
    events it may be negative."""
    at: Literal["grid", "events"] = "grid"
    """With `events`, a sample starts at the time point nearest to each onset."""
    per_sample: PositiveInt = 1
    """Consecutive windows in a sample."""
    max_per_recording: PositiveInt | None = None
    """Keeps this many samples, evenly spaced."""
    background: Text = "background"
    """The label of time that no interval covers."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.length is None and (self.per_sample > 1 or self.stride is not None):
            raise ValueError("per_sample and stride need a length. Add it.")
        if self.at == "grid" and str(self.delay).startswith("-"):
            raise ValueError("a negative delay needs `at: events`.")
        return self


# With more units than this, a graph for each window costs too much.
MANY_UNITS = 20_000


def graphs_over(over: str | None, units: int) -> str:
    """Gives `graph.over`, or its default for this many units."""
    return over or ("recording" if units > MANY_UNITS else "window")


class Graph(Section):
    """The edges between units. The default model reads none."""

    stored: bool = True
    """Makes the graphs while sharding. Otherwise they are made whenever they are read."""
    neighbours: PositiveInt = 30
    """Each unit's edges go to this many of its most correlated others."""
    search: Literal["exact", "approximate"] = "exact"
    """`approximate` is much quicker on a whole brain, and aims at 98% of the summed correlation."""
    over: Literal["window", "recording"] | None = None
    """What the correlations are taken over. Unset, `window`, or `recording` above 20,000 units. Such graphs
    are found on a GPU if there is one, where near ties can fall differently than on a CPU."""


class Spec(Section):
    """Which recordings to read, and how they become samples."""

    store: Text
    """The folder or URL that sharding writes to."""
    source: Source
    """The recordings and their labels."""
    units: UnitsSpec = UnitsSpec()
    """The voxels, vertices, parcels, components or channels."""
    clean: Clean = Clean()
    """Filters, confounds and scaling."""
    windows: Windows = Windows()
    """How recordings are cut into samples."""
    graph: Graph = Graph(stored=False)
    """The edges between units. Unset, none are stored, unless the job's encoder reads them."""
    float16: bool = True
    """Stores standardised signals as float16, unless a unit would not fit its range."""
    zarr: bool = True
    """Keeps the cleaned recordings. Without them, new windows need the raw files again."""


# Every key of a spec is in one of MODEL_KEYS, STUDY_KEYS and TRAINING_KEYS.

# These decide what a sample's values mean, so the data that a model is applied to must agree with it.
# A model holds its units ready made, and they are compared in place of their keys.
MODEL_KEYS = (
    "units.mask",
    "units.voxel_size",
    "units.atlas",
    "units.surfaces",
    "units.channels",
    "units.montage",
    "units.systems",
    "clean.detrend",
    "clean.standardize",
    "clean.high_pass",
    "clean.low_pass",
    "clean.notch",
    "clean.confounds",
    "clean.smooth",
    "clean.reference",
    "clean.resample",
    "windows.length",
    "windows.stride",
    "windows.delay",
    "windows.at",
    "windows.per_sample",
    "graph.neighbours",
    "graph.over",
)
# Where files lie and what their parts are called, and how exactly they are processed. Files that come without
# a spec borrow these from the model's own study.
BORROWED_KEYS = (
    "source.recordings",
    "source.id_column",
    "source.subject_column",
    "source.missing",
    "source.space",
    "source.mask",
    "source.events",
    "source.onsets_in",
    "source.compensation",
    "source.trigger_channel",
    "source.bad_stretches",
    "source.find_gaps",
    "source.confounds",
    "source.variable",
    "source.transpose",
    "windows.background",
    "graph.search",
    "float16",
)
# A number in these corrects one study's files. Other files must give that number themselves, or the user must
# say which holds.
TIMING_KEYS = ("source.repetition_time", "source.start_time")
# These describe one study's files, and differ freely between studies.
STUDY_KEYS = (
    *BORROWED_KEYS,
    *TIMING_KEYS,
    "source.root",
    "source.participants",
    "source.dataset",
    "source.aligned",
    "source.by_order",
    "units.table",
)
# These choose what is trained on and how it is kept. They say nothing about how to apply the model.
TRAINING_KEYS = (
    "store",
    "zarr",
    "graph.stored",
    "source.where",
    "source.allow_failures",
    "windows.max_per_recording",
)


def only_keys(spec: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """Selects dotted keys from a spec as JSON, in their sections. Keys that it lacks are left out."""
    chosen = {}
    for name, value in spec.items():
        if name in keys:
            chosen[name] = value
        elif isinstance(value, Mapping) and any(key.startswith(f"{name}.") for key in keys):
            chosen[name] = {key: each for key, each in value.items() if f"{name}.{key}" in keys}
    return chosen


def load_spec(url: str, overrides: Sequence[str] = ()) -> Spec:
    return validate(Spec, resolve(read_yaml(url), overrides, url), url)
