"""Guesses a job from the planned samples. Sizes, steps and learning rates are left to their defaults."""

import re
from collections.abc import Iterator
from typing import Any

import pandas as pd

from brainscale.config.job import Job
from brainscale.config.loading import validate
from brainscale.errors import UserError
from brainscale.jobs.plan import plan_job
from brainscale.recordings.tables import canonical, label_key, labels, require_column
from brainscale.shards.cohorts import Cohorts
from brainscale.shards.plan import Plan
from brainscale.shards.store import RECORDING_COLUMNS
from brainscale.starter.draft import Draft
from brainscale.starter.events import CLASS_COLUMNS, event_label
from brainscale.starter.split import SIGNS_OF_RELATIVES, guess_split
from brainscale.starter.words import FAMILY, FOLD, PERSON, is_named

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
    """Of a table with thousands of columns, the first few and those whose names say what they are."""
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
