"""Guesses at `units`, and at which way ready-made time series lie."""

import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pandas as pd

from brainscale.cli.starter.draft import Draft, only, plan_of
from brainscale.cli.starter.folder import IMAGE, TABLE, Folder
from brainscale.cli.starter.naming import ATLAS, found_in
from brainscale.data.planning import Plan
from brainscale.errors import UserError
from brainscale.recordings import bids, formats

_UNIT_TABLES = "unit|roi|parcel|component|atlas|label|region|node|dseg|coord"
_ATLAS_IMAGES = f"atlas|parcel|dseg|roi|(?<![a-z])({ATLAS})(?![a-z])"
# Of atlases whose names do not hold the number.
_PARCELS = {"aal": [90, 116], "ez": [116], "ho": [110, 111, 112], "tt": [97]}
# Each candidate is tried on some recordings, which takes time.
_MOST_CANDIDATES, _MOST_RECORDINGS = 4, 12


def unit_guesses(folder: Folder, catalogue: pd.DataFrame, draft: Draft, given: Draft) -> list[Draft]:
    """The likeliest first."""
    stated = any(given.get(f"units.{key}") for key in ("mask", "atlas", "table", "channels"))
    family = formats.family_by_ending(catalogue.path[0])
    if family == "series":
        return [_of_series(folder, catalogue, draft, given, stated)]
    if stated:
        return [Draft()]
    if family == "volumes":
        guesses = list(_of_volumes(folder, catalogue))
    elif family == "surfaces":
        guesses = list(_of_surfaces(folder, catalogue.path[0]))
    else:
        guesses = [
            Draft().set("units.channels", None, "All brain channels of the first recording. Or list names.")
        ]
    if not guesses:
        raise UserError(
            f"Found no mask or atlas for images such as {catalogue.path[0]}. Name one in units.mask or "
            "units.atlas. For images in MNI space, use units.mask=mni152 source.space=MNI152. Raw images "
            "must be registered first, as by fMRIPrep."
        )
    return guesses


def _candidates(folder: Folder, catalogue: pd.DataFrame, words: str, ending: str) -> list[str]:
    """Files of no one subject, and not of another atlas than the one that the recordings name."""
    subjects = set(catalogue.subject) if catalogue.subject.nunique() > 1 else set()
    recordings, own = set(catalogue.path), set(found_in(catalogue.path[0], ATLAS))
    paths = [
        path
        for path in folder.shared(words, ending)
        if path not in recordings
        and not subjects.intersection(path.split("/")[:-1])
        and not any(len(word) > 3 and word in subjects for word in re.split("[-/_.]", path))
    ]
    named = [path for path in paths if own.intersection(found_in(path, ATLAS))]
    unnamed = [path for path in paths if not own or not found_in(path, ATLAS)]
    # An atlas's name has many spellings, such as schaefer100 and Schaefer2018_100Parcels.
    initials = {word[:4] for word in own if len(word) > 5}
    alike = [path for path in paths if initials.intersection(word[:4] for word in found_in(path, ATLAS))]
    return list(dict.fromkeys(named + alike + unnamed))[:_MOST_CANDIDATES]


def _tables(folder: Folder, catalogue: pd.DataFrame) -> Iterator[Draft]:
    for path in _candidates(folder, catalogue, _UNIT_TABLES, TABLE):
        yield Draft().set("units.table", path, "Guessed: a row for each unit, with name, x, y, z and system.")


def _of_series(folder: Folder, catalogue: pd.DataFrame, draft: Draft, given: Draft, stated: bool) -> Draft:
    """A table or an atlas is taken only if it fits the files the way that they lie."""
    spread = np.linspace(0, len(catalogue) - 1, _MOST_RECORDINGS).round().astype(int)
    paths = list(catalogue.path[spread].unique())
    fixed = given | only(paths)
    ways = _ways(draft, fixed, paths[0])
    why = "Guessed: its parcels are the files' regions, and give them their positions."
    images = _candidates(folder, catalogue, _ATLAS_IMAGES, IMAGE)
    atlases = [Draft().set("units.atlas", path, why) for path in images]
    tables = list(_tables(folder, catalogue))
    both = [atlas | table for atlas in atlases[:2] for table in tables[:2]]
    fitting = []
    for units in [] if stated else [*both, *tables, *atlases]:
        for way, bare in ways:
            with suppress(UserError):
                plan = plan_of(draft | units | way | fixed)
                if len(plan.failures) <= len(bare.failures) and len(plan.units.table) == len(
                    bare.units.table
                ):
                    fitting.append((plan.units.table.x.notna().any(), units | way))
        if any(has_positions for has_positions, _ in fitting):
            break
    if fitting:
        return max(fitting, key=lambda each: each[0])[1]
    return ways[0][0] if ways else Draft()


def _ways(draft: Draft, fixed: Draft, path: str) -> list[tuple[Draft, Plan]]:
    """Whether rows are time points or units: one answer where the files tell, and otherwise both."""
    as_is = Draft().set(
        "source.transpose", False, "Assumed: each row is a time point, and each column a unit."
    )
    flipped = Draft().set(
        "source.transpose", True, "Guessed: each row is a unit, and each column a time point."
    )
    ways = []
    for way in (as_is, flipped):
        with suppress(UserError):
            ways.append((way, plan_of(draft | way | fixed)))
    if len(ways) < 2 or "source.transpose" in fixed.entries:
        return ways[:1]
    plans = [plan for _, plan in ways]
    atlases = found_in(path, ATLAS)
    sizes = [size for word in atlases for size in _PARCELS.get(word, map(int, re.findall(r"\d+", word)))]
    roughness = [_roughness(plan) for plan in plans]
    signs = (
        # Lengths differ between people, and the number of regions does not.
        [-len(plan.failures) for plan in plans],
        [len(plan.units.table) in sizes for plan in plans],
        # A signal changes less from one time point to the next than from one region to the next.
        [2 * own < other for own, other in zip(roughness, roughness[::-1], strict=True)],
    )
    for first, second in signs:
        if first != second:
            return [ways[int(second > first)]]
    return ways


def _roughness(plan: Plan) -> float:
    """The median step between the first recording's time points."""
    clean = plan.spec.clean.model_validate({"detrend": False, "standardize": False})
    try:
        signal = plan.entries[0].recording.read(plan.spec.model_copy(update={"clean": clean}), plan.units)
    except UserError:
        return np.nan
    return float(np.median(np.diff(signal.astype(float)) ** 2))


def _of_volumes(folder: Folder, catalogue: pd.DataFrame) -> Iterator[Draft]:
    voxels = "Its voxels are the units. For parcel means, replace this by `atlas: FILE`."
    first = catalogue.path[0]
    masks = _candidates(folder, catalogue, "mask", IMAGE)
    atlases = _candidates(folder, catalogue, _ATLAS_IMAGES, IMAGE)
    networks = _candidates(folder, catalogue, "network|system|yeo", IMAGE)
    systems = [path for path in networks if path not in masks + atlases]
    if catalogue.subject.nunique() == 1:
        masks += [path for path in folder.files if re.search(f"mask{IMAGE}", path) and path not in masks][:2]
    for path in masks:
        mask = Draft().set("units.mask", path, f"Guessed by its name. {voxels}")
        yield from (
            mask.set("units.systems", each, "Guessed: it labels functional systems.") for each in systems
        )
        yield mask
    for path in atlases:
        yield Draft().set("units.atlas", path, "Guessed by its name. The units are its parcels' means.")
    template = (
        Draft()
        .set("units.mask", "mni152", f"The images are in MNI space. {voxels}")
        .set("units.voxel_size", 6, "In mm, to suit one machine. Remove it for all 2 mm voxels.")
    )
    space = bids.entities(first).get("space")
    if space and space.lower().startswith("mni152"):
        yield template
    elif not space and _is_named_as_registered(folder, first):
        yield template.set("source.space", "MNI152", "Guessed from the files' names.")


def _is_named_as_registered(folder: Folder, path: str) -> bool:
    """Tells whether an image is named as HCP, ABIDE, ADHD-200 or SPM name those in MNI space."""
    is_of_spm = any(re.search(r"(^|/)(rp_[^/]*\.txt|SPM\.mat)$", each) for each in folder.files)
    is_warped = is_of_spm and re.search(r"(^|/)s?w[^/]*$", path)
    return bool(is_warped or re.search(r"MNINonLinear|func_preproc|nwmrda|(?i:mni152)", path))


def _of_surfaces(folder: Folder, first: str) -> Iterator[Draft]:
    placed = Draft()
    for left in folder.shared("midthickness", r"\.surf\.gii$"):
        if (right := bids.right_hemisphere(left)) in folder.files:
            placed = Draft().set(
                "units.surfaces", [left, right], "Guessed: these give vertices their positions."
            )
    dense = not first.lower().endswith(".ptseries.nii")
    for path in folder.shared("", r"\.dlabel\.nii$")[:_MOST_CANDIDATES] if dense else ():
        yield placed.set(
            "units.atlas", path, "Guessed. The units are its parcels. Remove it for every vertex."
        )
    for each in (placed, Draft()):
        yield each.set("units.atlas", None, "The units are the files' own. Name a dlabel for parcel means.")
