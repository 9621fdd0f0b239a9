"""report.html: one page about a run, finished or not, that needs nothing but itself."""

import shlex
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from brainscale.config.job import Job, Split
from brainscale.config.loading import validate
from brainscale.data.cohorts import Cohorts
from brainscale.data.store import Store, open_store
from brainscale.errors import BrainscaleError, UserError
from brainscale.evaluation.scores import headline
from brainscale.evaluation.splits import COLUMNS, partition
from brainscale.inference.model_config import Config, read_config
from brainscale.migrations.model_folders import upgraded_scores
from brainscale.recordings.simulate import SIMULATED
from brainscale.recordings.tables import from_tsv
from brainscale.report import pictures, plots, text
from brainscale.report.quality import write_quality_page
from brainscale.report.rendering import inline, write_page
from brainscale.report.summaries import counts, label_counts
from brainscale.runtime import storage
from brainscale.runtime.storage import outputs
from brainscale.training.record import (
    labelled_data,
    read_staleness,
    recorded_settings,
    recorded_split,
    written_job,
)
from brainscale.training.run_folder import (
    PRETRAIN,
    Line,
    fold_folders,
    is_finished,
    read_metrics,
    read_resumes,
)

# A map for the report is made only where these steps on two samples or more fit in this many signal values.
_MAP_STEPS, _MAP_SAMPLES, _MAP_VALUES = 12, 16, 2**25
_MOST_REASONS = 50
_TABLES = {"model": "predictions.tsv", "baseline": "baseline.tsv", "covariates": "covariates.tsv"}


def _optional(url: str) -> bytes | None:
    return storage.read(url) if storage.exists(url) else None


def _data_section(data: Cohorts, url: str, run: str, group: str) -> dict[str, Any]:
    recordings, manifests = data.recordings, [store.manifest for store in data.stores]
    reasons = [item for each in manifests for key in ("failures", "unselected") for item in each[key].items()]
    lengths = " to ".join(map(str, data.samples.length.agg(["min", "max"]).unique()))
    datasets = dict.fromkeys(filter(None, (store.spec["source"]["dataset"] for store in data.stores)))
    facts = {
        "Data set": ", ".join(datasets) or "not named",
        "Recordings": f"{len(recordings):,}, from {text.counted(recordings.subject.nunique(), 'subject')}",
        "Samples": f"{len(data):,}, of {lengths} time points",
        "Units": f"{len(data.units):,}, in the systems {counts(data.units.system)}",
    }
    if incomplete := int((recordings.missing_units > 0).sum()):
        facts["Recordings that lack some units"] = f"{incomplete:,}"
    if split := _optional(storage.join(run, "split.tsv")):
        groups = counts(from_tsv(split).set_axis(COLUMNS, axis=1).split)
        facts[f"Split by {group}" if run == url else f"First fold's split by {group}"] = groups
    left_out = {
        "Recordings that failed or were not selected": len(reasons),
        "Samples with no onset, no room or a bad stretch": sum(each["left_out"] for each in manifests),
    }
    return {
        "is_simulated": SIMULATED in datasets,
        "facts": facts,
        "labels": label_counts(data.samples),
        "left_out": left_out,
        "reasons": reasons[:_MOST_REASONS],
        "picture": inline(pictures.png(pictures.systems(pictures.units_of(data.stores[0])))),
    }


def _make_attribution(head: str, data: Cohorts) -> None:
    values = len(data.units) * data.spec["windows"]["per_sample"] * data.samples.length.max()
    if (count := min(_MAP_SAMPLES, _MAP_VALUES // (_MAP_STEPS * values))) < 2:
        return
    from brainscale.inference.data_source import DataSource
    from brainscale.inference.explain import components_of, mean_attribution, tested_by
    from brainscale.inference.model_folder import Trained
    from brainscale.report.maps import write_maps

    chosen = np.sort(np.random.default_rng(0).permutation(tested_by(head, data.samples))[:count])
    try:
        model = Trained.load(storage.join(head, "model"))
        found = mean_attribution(model, DataSource.of(data, model), chosen, None, _MAP_STEPS)
    except UserError:  # the model needs a user's code, or no sample is predicted rightly
        return
    answer = text.answer_of(model.require_head().weights)
    found = replace(found, members={})  # whose pictures `explain` draws
    write_maps(f"{head}/attribution", {("", ""): found}, model.units, components_of(model), answer)


def _predictions_picture(heads: list[str], scores: dict[str, Any], config: Config) -> str:
    """Draws the rows of these folds together."""
    pooled = {
        method: pd.concat([from_tsv(storage.read(f"{head}/{name}")) for head in heads], ignore_index=True)
        for method, name in _TABLES.items()
        if method == "model" or method in scores
    }
    return inline(pictures.png(plots.predictions(pooled, config["classes"], config["positive"])))


def _results(url: str, folders: list[str], stage: str, data: Cohorts | None) -> dict[str, Any]:
    """Gathers the results of a head. Until every fold and seed is scored, they are those of the first run
    that is."""
    heads = [f"{folder}/{stage}" for folder in folders if storage.exists(f"{folder}/{stage}/scores.json")]
    config = read_config(f"{heads[0]}/model") if heads else None
    if config is None:
        return {}
    first = heads[0]
    overall = len(heads) == len(folders) and storage.exists(f"{url}/{stage}/scores.json")
    scores = upgraded_scores(
        storage.read_json(f"{url}/{stage}/scores.json" if overall else f"{first}/scores.json")
    )
    scores.setdefault("metric", headline(scores, config["positive"] is not None))
    found: dict[str, Any] = {
        "scores": scores,
        "only": None if overall else first.removeprefix(f"{url}/").removesuffix(f"/{stage}"),
        "model": config["architecture"],
        "unlabelled": config["unlabelled"],
        "inherited": config.get("inherited"),
    }
    if config["names"]:  # a user's task, whose outputs we cannot interpret
        return found
    # The first seed's folds come first.
    found["picture"] = _predictions_picture(heads[: len(scores.get("folds", [first]))], scores, config)
    if config["level"] == "unit":
        return found
    if data is not None and not storage.exists(f"{first}/attribution.png"):
        _make_attribution(first, data)
    attribution = _optional(f"{first}/attribution.png")
    over_time = _optional(f"{first}/attribution-time.png")
    found["over_time"] = over_time and inline(over_time)
    command = ["brainscale", "explain", f"{first}/model", "DATA", "--out", f"{first}/attribution"]
    return found | {"attribution": attribution and inline(attribution), "explain": shlex.join(command)}


def _skill(curves: list[list[Line]], keeps_best: bool) -> dict[str, float] | None:
    """The mean over the runs of the held-out skill of the kept weights, and of the linear predictor."""
    order = (lambda line: -line["validation_loss"]) if keeps_best else (lambda line: line["step"])
    validated = ([line for line in lines if "validation_skill" in line] for lines in curves)
    table = pd.DataFrame([max(lines, key=order) for lines in validated if lines])
    if table.empty:
        return None
    means = table.filter(["validation_skill", "validation_linear_skill"]).mean()
    return {name.removeprefix("validation_"): value for name, value in means.items()}


def _make_hidden_signal(folder: str, data: Cohorts, split: Split | None) -> None:
    """Draws the hidden signal of a sample that a finished `masked` pretraining has not trained on."""
    url = storage.join(folder, PRETRAIN, "model")
    config = read_config(url)
    if config is None or config["architecture"]["objective"] != "masked":
        return
    parts = partition(split, recorded_split(folder), data.samples)
    held_out = np.r_[parts["validation"], parts["test"]]
    if not len(held_out):
        return
    from brainscale.inference.data_source import DataSource
    from brainscale.inference.model_folder import Trained
    from brainscale.report.hidden_signal import hidden_signal

    try:
        model = Trained.load(url)
    except UserError:  # the encoder is a user's
        return
    if figure := hidden_signal(model, DataSource.of(data, model), int(held_out[0])):
        storage.write(storage.join(folder, PRETRAIN, "hidden.png"), pictures.png(figure))


def _hidden_signal(folder: str, data: Cohorts | None, split: Split | None) -> str | None:
    url = storage.join(folder, PRETRAIN, "hidden.png")
    if data is not None and not storage.exists(url):
        _make_hidden_signal(folder, data, split)
    picture = _optional(url)
    return inline(picture) if picture else None


def _stage(url: str, folders: list[str], stage: str, data: Cohorts | None) -> dict[str, Any]:
    urls = [storage.join(folder, stage) for folder in folders]
    curves = [(lines, read_resumes(each)) for each in urls if (lines := read_metrics(each))]
    finished = sum(map(is_finished, urls))
    if finished == len(urls):
        state = "finished"
    elif len(urls) > 1:
        kind = "runs" if folders[0].startswith(f"{url}/seed-") else "folds"
        state = f"finished in {finished} of {len(urls)} {kind}"
    else:
        state = f"at step {curves[0][0][-1]['step']}" if curves else "not started"
    found = {
        "name": stage.removeprefix("finetune/"),
        "state": state,
        "runs": len(curves),
        "resumes": sorted({step for _, resumes in curves for step in resumes}),
        "curves": curves and inline(pictures.png(plots.training(curves))),
    }
    if stage == PRETRAIN:
        settings = recorded_settings(urls[0]) or {}
        keeps_best = bool(settings.get(PRETRAIN, {}).get("patience"))
        return found | {"skill": _skill([lines for lines, _ in curves], keeps_best)}
    return found | _results(url, folders, stage, data)


def _data_of(job: dict[str, Any], url: str) -> Cohorts:
    """The samples that the run is pinned to, with the labels in force."""
    provenance = job["provenance"]

    def stores(versions: str) -> list[Store]:
        return [open_store(*each) for each in zip(provenance["stores"], versions.split("+"), strict=True)]

    labels = stores(provenance["labels"]) if provenance.get("labels") else None
    return labelled_data(validate(Job, job, f"{url}/job.yaml"), stores(provenance["store"]), labels)


def write_report(url: str, out: str | None = None) -> str:
    url = storage.absolute(url)
    job = written_job(url)
    if job is None and storage.exists(f"{url}/manifest.json"):
        # A store may be shared or read-only, so its page does not go into it.
        return write_quality_page(url, out or f"{url.rsplit('/')[-1]}-quality.html")
    if job is None:
        raise UserError(f"{url} is not a run or a store. Name a job's output, or a spec's store.")
    page_url = f"{url}/report.html"
    out = storage.absolute(out) if out else page_url
    if out != page_url:
        outputs.check_replaceable(out, "report")
    provenance, folders = job["provenance"], fold_folders(url) or [url]
    try:
        data, problem = _data_of(job, url), None
    except BrainscaleError as error:  # the run may be read from a machine that cannot reach its store
        data, problem = None, str(error)
    names = [PRETRAIN] * bool(job["pretrain"]) + [f"finetune/{name}" for name in job["finetune"]]
    split = None if job["split"] is None else validate(Split, job["split"], f"{url}/job.yaml")
    again = shlex.join(["brainscale", "run", f"{url}/job.yaml", f"output={url}-again"])
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of letters that the font lacks
        values = {
            "name": url.rsplit("/")[-1],
            "stale": read_staleness(url) if data else [],
            "data": data and _data_section(data, url, folders[0], split.group if split else ""),
            "problem": problem,
            "map_samples": _MAP_SAMPLES,
            "stages": [_stage(url, folders, name, data) for name in names],
            "hidden_signal": _hidden_signal(folders[0], data, split),
            "provenance": provenance,
            "command": f"cd {shlex.quote(provenance['directory'])}\n{again}",
            "job": storage.read(f"{url}/job.yaml").decode(),
        }
    write_page("page.html", values, out, claim=out != page_url)
    return out
