"""Guessing a job."""

import logging
import re
from collections.abc import Iterator
from typing import Any

import pandas as pd

from brainscale.cli.starter.draft import Draft
from brainscale.cli.starter.naming import FAMILY, FOLD, PERSON, is_named
from brainscale.cli.starter.spec import CLASS_COLUMNS, event_label
from brainscale.config.job import Job
from brainscale.config.loading import validate
from brainscale.data.cohorts import Cohorts
from brainscale.data.planning import Plan
from brainscale.data.store import RECORDING_COLUMNS
from brainscale.errors import UserError
from brainscale.recordings.tables import canonical, label_key, labels, require_column
from brainscale.training.plan import plan_job

log = logging.getLogger(__name__)


# Guesses a job's split.

_FOLDS = 5
# With fewer groups, none can be spared for validation.
_FEWEST_TO_VALIDATE = 10
SIGNS_OF_RELATIVES = r"zygosity.*|twin.*|sibling.*"


def guess_split(plan: Plan, given: Draft) -> Draft:
    """`given` has what the user set, which wins."""
    samples = plan.samples
    draft = given if given.get("split.group") else _group(plan)
    if not draft.get("split.group"):
        return Draft().set("split", None, "One recording cannot be split, so nothing is scored.")
    groups = labels(require_column(samples, draft.get("split.group"), "split.group"))
    draft = draft.set(
        "split.folds", min(_FOLDS, groups.nunique()), "Seeded, and stratified by the first target."
    )
    test = "0"
    for name in samples.columns:
        if is_named(name, FOLD) and _divides(samples, name):
            cells = labels(samples[name])
            if cells.groupby(groups).nunique().max() == 1:
                draft = draft.set(
                    "split.folds", name, "Guessed: it holds the folds. A number would make that many."
                )
                test = min(cells.unique(), key=_test_first)
    draft = draft.set("split.test", test, "One fold's score is noisy. `all` tests each in turn.")
    if groups.nunique() < _FEWEST_TO_VALIDATE:
        draft = draft.set("split.validation", "none", "There are too few groups to spare any.")
    return draft | given


def _test_first(fold: str) -> tuple[bool, bool, str]:
    return (
        not label_key(fold).startswith(("test", "eval", "holdout")),
        label_key(fold).startswith("train"),
        fold,
    )


def _divides(samples: pd.DataFrame, name: str) -> bool:
    return name in samples and samples[name].notna().all() and labels(samples[name]).nunique() > 1


def _group(plan: Plan) -> Draft:
    if family := _family_column(plan.recordings):
        return Draft().set("split.group", family, "Relatives stay on one side.")
    if _divides(plan.samples, "subject"):
        has_twins = any(is_named(name, SIGNS_OF_RELATIVES) for name in plan.recordings.columns)
        if has_twins or "MNINonLinear" in plan.recordings.path[0]:
            log.warning(
                "This cohort seems to have twins or siblings, and no table says who they are, so relatives "
                "can be on both sides of the split. Add the table of families to source.participants."
            )
        why = "No person is on two sides. Name a family's column if there are relatives."
        return Draft().set("split.group", "subject", why)
    for name, plural in (("run", "runs"), ("session", "sessions"), ("path", "recordings")):
        if _divides(plan.samples, name):
            return Draft().set("split.group", name, f"There is one subject, so {plural} are the groups.")
    return Draft()


def _family_column(recordings: pd.DataFrame) -> str | None:
    """Chooses, of several, the one that makes the largest families."""
    names = [name for name in recordings.columns if is_named(name, FAMILY) and recordings[name].nunique() > 1]
    if not names:
        return None
    name = min(names, key=lambda name: (recordings[name].isna().any(), recordings[name].nunique()))
    if len(blank := recordings.subject[recordings[name].isna()].unique()):
        raise UserError(
            f"{name} is blank for {len(blank)} subject(s), such as {blank[0]}, whose relatives could then be "
            f"on the other side of the split. Leave them out with 'source.where={{{name}: \"!= n/a\"}}', or "
            "set split.group=subject if nobody is related."
        )
    return name


# Guesses a job from the planned samples. Sizes, steps and learning rates are left to their defaults.

_MOST_TARGETS, _MOST_CLASSES = 3, 10
# Forms of a column's canonical name.
_SITE, _SEX, _AGE = r"(site|scanner|cent(er|re))(_id)?", r"sex|gender", r"age(_.*)?"
_DIAGNOSIS = r"(.*_)?(diagnosis|dx|group|label|class|condition)(_.*)?"
_NO_TARGET = (
    rf"{FOLD}|{FAMILY}|{PERSON}|{_SITE}|path|dataset|acq|ce|rec|tr|x|(.*_)?id|(label_)?repetition_?time|acq_time"
    r"|mean_fd|unnamed.*|(session|run|dir|date|scan|number|montage)\d*"
)
_NEGATIVE = r"(healthy[ _]?)?controls?|healthy|hc|td|cn|normal|rest|baseline|background|bckg"


def with_likely_labels(plan: Plan, split: Draft) -> Plan:
    """Keeps, of a table with thousands of columns, the first few and those whose names say what they are."""
    known = "|".join((FOLD, FAMILY, SIGNS_OF_RELATIVES, _SITE, _SEX, _AGE, _DIAGNOSIS))
    named = [str(value) for value, _ in split.entries.values()]
    return plan.with_labels([*named, *(name for name in plan.participant_columns if is_named(name, known))])


def guess_job(draft: Draft, plan: Plan, split: Draft) -> Draft:
    """`split` has what the user set."""
    draft = (
        (draft | guess_split(plan, split))
        .set("compute.workers", 1, "One for each GPU, or a few on a CPU. Only the speed changes.")
        .set("pretrain", {}, "Self-supervised, with the default settings. Remove it to train heads alone.")
    )
    data, group = Cohorts([plan]), draft.get("split.group") or "path"

    def problem(draft: Draft) -> UserError | None:
        try:
            plan_job(validate(Job, draft.values(), "the job"), data)
        except UserError as error:
            return error
        return None

    if error := problem(draft):
        raise error
    targets = 0
    for heads in _heads(plan, group):
        if not heads.entries.keys() & draft.entries.keys() and not problem(draft | heads):
            draft |= heads
            targets += 1
        if targets == _MOST_TARGETS:
            break
    why = (
        "No column looks like a label. Name a table in source.participants, and add {NAME: {target: COLUMN}}."
    )
    return draft if targets else draft.set("finetune", {}, why)


def _named(samples: pd.DataFrame, form: str) -> list[str]:
    return [name for name in samples.columns if is_named(name, form)]


def _heads(plan: Plan, group: str) -> Iterator[Draft]:
    """The heads for each column that looks like a label, the likeliest first."""
    samples = plan.samples
    event = event_label(samples.drop(columns=plan.recordings.columns, errors="ignore"))
    designed = [name for name in (event, "task") if name and name in samples and samples[name].nunique() > 1]
    others = [
        name
        for name in plan.recordings.columns
        if name not in RECORDING_COLUMNS and not is_named(name, _NO_TARGET)
    ]
    known = [name for form in (_DIAGNOSIS, _SEX, _AGE) for name in _named(samples, form) if name in others]
    # An experiment's own conditions are what its data are for.
    for index, name in enumerate(designed[:1] or dict.fromkeys(known + others)):
        if (
            task := _task(samples[name], require_column(samples, group, "split.group"), name in designed)
        ) is None:
            continue
        head, why = task
        if name in plan.participant_columns and (covariates := _covariates(samples, name)):
            head["covariates"] = covariates
            why += " The covariates alone are scored beside it."
        key = "finetune." + (re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-").lower() or f"head-{index + 1}")
        heads = Draft().set(key, head, why)
        # FST-Mamba reads changes in connectivity, which suits fMRI at rest.
        if index == 0 and plan.units.modality == "fmri" and plan.spec.windows.at == "grid":
            fst = {"model": "fst-mamba"} | head
            heads = heads.set(f"{key}-fst", fst, "The same target, from dynamic connectivity.")
        yield heads


def _covariates(samples: pd.DataFrame, target: str) -> list[str]:
    firsts = (name for form in (_SITE, _AGE, _SEX) for name in _named(samples, form)[:1])
    return [name for name in firsts if name != target and samples[name].nunique() > 1]


def _task(cells: pd.Series, groups: pd.Series, designed: bool) -> tuple[dict[str, Any], str] | None:
    name, count = str(cells.name), cells.nunique()
    # Events number their conditions, but a column of another name with many values is a measure.
    are_codes = designed and (count <= _MOST_CLASSES or canonical(name) in (*CLASS_COLUMNS, "task"))
    if pd.api.types.is_numeric_dtype(cells) and not are_codes and count > 2:
        whole = pd.api.types.is_integer_dtype(cells)
        if count > _MOST_CLASSES or not whole or is_named(name, _AGE):
            why = f"Guessed: a number, from {cells.min():g} to {cells.max():g}."
            return {"task": "regression", "target": name}, why
    # A class has to be in two groups to be both learnt and tested.
    spread = groups.groupby(labels(cells)).nunique()
    if len(spread) < 2 or (not designed and (len(spread) > _MOST_CLASSES or (spread > 1).sum() < 2)):
        return None
    head, classes = {"target": name}, spread.index.tolist()
    cases = [each for each in classes if not re.fullmatch(_NEGATIVE, label_key(each))]
    if len(classes) == 2 and len(cases) == 1:
        head["positive"] = cases[0]
    return head, f"Guessed: {len(classes)} classes ({', '.join(classes[:_MOST_CLASSES])})."
