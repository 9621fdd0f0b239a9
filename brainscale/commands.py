"""The commands as functions. Each imports what it needs, so that sharding starts without torch."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from brainscale.config.compute import Compute
from brainscale.config.loading import validate
from brainscale.config.spec import Spec, load_spec
from brainscale.data.store import Store
from brainscale.errors import UserError
from brainscale.report.text import answer_of
from brainscale.runtime import storage
from brainscale.runtime.ray_runtime import RayRuntime

if TYPE_CHECKING:
    from brainscale.inference.data_source import DataSource, Labels
    from brainscale.inference.evaluate import Evaluation
    from brainscale.inference.model_folder import Trained
    from brainscale.inference.predict import Inference

log = logging.getLogger(__name__)
Location = str | os.PathLike
Data = Location | Store | Sequence[Location]


def _listed(overrides: str | Sequence[str]) -> list[str]:
    return [overrides] if isinstance(overrides, str) else list(overrides)


def shard(spec: Location, overrides: Sequence[str] = ()) -> Store:
    """Builds or updates a store, as `brainscale shard` does.

    Parameters
    ----------
    spec : str or path
        A dataset spec's file.
    overrides : list of str
        Such as `["windows.length=9"]`.

    Returns
    -------
    Store
        The open store, with the tables `units`, `recordings` and `samples`.

    Examples
    --------
    >>> store = brainscale.shard("data_shards/haxby.yaml")
    >>> len(store.recordings)
    12
    """
    from brainscale.data.planning import plan_store
    from brainscale.data.writer import write_store

    loaded = load_spec(str(spec), _listed(overrides))
    with RayRuntime() as runtime:
        return write_store(plan_store(loaded), runtime)


@dataclass(frozen=True)
class Results:
    """What `run` returns.

    Attributes
    ----------
    output : str
        The run's folder or URL.
    scores : dict
        Each head's scores.json, by the head's name.
    """

    output: str
    scores: dict[str, dict[str, Any]]

    @property
    def table(self) -> pd.DataFrame:
        """A row for each head and metric: the score, its interval, and the baseline's and members'."""
        rows = [
            {"head": head, "metric": metric, "score": value}
            | dict(zip(("low", "high"), scores["interval"][metric] or [None] * 2, strict=True))
            | {
                name: each["test"][metric]
                for name, each in ({"baseline": scores["baseline"]} | scores["members"]).items()
            }
            for head, scores in self.scores.items()
            for metric, value in scores["test"].items()
        ]
        return pd.DataFrame(
            rows, columns=None if rows else ["head", "metric", "score", "low", "high", "baseline"]
        )


def run(job: Location, overrides: Sequence[str] = ()) -> Results:
    """Shards, pretrains, fine-tunes and reports, as `brainscale run` does. The same call resumes.

    Parameters
    ----------
    job : str or path
        A job's file.
    overrides : list of str
        Such as `["compute.workers=2"]`.

    Returns
    -------
    Results
        With `output`, `scores` (each head's scores.json) and `table` (a row for each head and metric).

    Examples
    --------
    >>> results = brainscale.run("jobs/haxby.yaml")
    >>> results.scores["category"]["n"], list(results.table.columns[:3])
    (24, ['head', 'metric', 'score'])
    """
    from brainscale.config.job import load_job
    from brainscale.launch.pipeline import run_job

    loaded = load_job(str(job), _listed(overrides)).with_absolute_locations()
    scores = run_job(loaded)
    if os.environ.get("RANK", "0") == "0":  # torchrun runs the script on every rank
        from brainscale.report.page import write_report

        write_report(loaded.output)
    return Results(loaded.output, scores)


def _source(
    trained: "Trained", data: Data | Spec, overrides: Sequence[str], embeds: bool, labels: "Labels"
) -> "DataSource":
    from brainscale.inference.data_source import from_spec, from_store, open_source

    if isinstance(data, Spec):
        return from_spec(trained, data, "The spec", embeds, labels)
    if isinstance(data, Store):
        if overrides:
            raise UserError("The data is a store, so overrides cannot apply. Name its spec instead.")
        return from_store(trained, data, embeds, labels)
    locations = [str(data)] if isinstance(data, str | os.PathLike) else list(map(str, data))
    if not locations:
        raise UserError("There is no DATA. Name a store, a spec or recordings.")
    return open_source(trained, locations, _listed(overrides), embeds, labels)


def place_of(device: str, workers: int) -> str | Compute:
    """One worker is this process."""
    return device if workers == 1 else validate(Compute, {"workers": workers, "device": device}, "arguments")


def scoring_columns(target: str | None, where: Mapping[str, Any] | None, group: str) -> list[str]:
    return [target or "", *(where or ()), group]


@contextmanager
def applying(
    model: Location,
    data: Data | Spec,
    overrides: Sequence[str],
    place: str | Compute,
    allow_code: bool,
    embeds: bool = False,
    labels: Sequence[str] | None = None,
    member: str | None = None,
) -> Iterator["Inference"]:
    """`place` is a device of this process, or the workers to start. `labels` are the columns to score by."""
    import torch

    from brainscale.inference.model_folder import Trained
    from brainscale.inference.predict import Inference
    from brainscale.models.blocks import fixed_weights

    if isinstance(place, str) and torch.device(place).type == "cuda" and not torch.cuda.is_available():
        raise UserError("--device is cuda, but torch sees no GPU. Check the driver, or use cpu.")
    trained = Trained.load(str(model), allow_code, member)
    trained.module.requires_grad_(False)  # `explain` wants the gradients of the inputs alone
    if not embeds:
        log.info(f"The answers are those of {answer_of(trained.require_head().weights)}")
    source = _source(trained, data, overrides, embeds, labels)
    if isinstance(place, str):
        trained.module.to(place)
        with fixed_weights():
            yield Inference(trained, source)
        return
    with RayRuntime() as runtime:
        runtime.start()
        from brainscale.launch.distributed_inference import DistributedInference

        with closing(DistributedInference(trained, source, place)) as inference:
            yield inference


def predict(
    model: Location,
    data: Data,
    overrides: Sequence[str] = (),
    *,
    per_sample: bool = False,
    member: str | None = None,
    device: str = "cpu",
    workers: int = 1,
    allow_code: bool = False,
) -> pd.DataFrame:
    """A head's predictions, as `brainscale predict` writes them.

    Parameters
    ----------
    model : str or path
        A head's model folder.
    data : Store, str, path, or a list of paths
        A store, a spec's file, or recordings, their folders or patterns.
    overrides : list of str
        For a spec or recordings, such as `["clean.resample=250"]`.
    per_sample : bool
        Does not average a subject's samples.
    member : {"network", "probe", "linear"}, optional
        The one member that answers. Unset, the ensemble does.
    device : str
        Where the model runs, such as "cuda".
    workers : int
        More than one share the samples under Ray, each with a GPU or a share of the cores.
    allow_code : bool
        As for `load_model`.

    Returns
    -------
    DataFrame
        A row for each subject, sample or unit, as the head was scored: the identifying columns, `prediction`,
        and `p_CLASS` for each class.

    Examples
    --------
    >>> table = brainscale.predict("runs/haxby/finetune/category/model", "stores/haxby")
    >>> table.filter(like="p_").shape
    (96, 8)
    """
    from brainscale.inference.predict import prediction_tables

    with applying(model, data, overrides, place_of(device, workers), allow_code, member=member) as inference:
        return pd.concat(prediction_tables(inference, per_sample), ignore_index=True)


def evaluate(
    model: Location,
    data: Data,
    overrides: Sequence[str] = (),
    *,
    target: str | None = None,
    where: Mapping[str, Any] | None = None,
    merge: Mapping[str, Any] | None = None,
    group: str = "subject",
    disjoint: bool = False,
    member: str | None = None,
    device: str = "cpu",
    workers: int = 1,
    allow_code: bool = False,
) -> "Evaluation":
    """A head's scores on another labelled cohort. It refuses one that overlaps the model's training data.

    Parameters
    ----------
    model, data, overrides, member, device, workers, allow_code
        As for `predict`.
    target : str, optional
        The column of the labels. Unset, it has the name that it had in training.
    where : dict, optional
        Scores the samples that meet these conditions, such as `{"site": ["NYU", "KKI"]}`.
    merge : dict, optional
        This cohort's labels for the model's classes, such as `{"autism": ["ASD"]}`.
    group : str
        The column whose groups are resampled for the intervals.
    disjoint : bool
        Declares that the model saw none of these people, where that cannot be checked.

    Returns
    -------
    Evaluation
        With `level`, `n`, `groups`, `test`, `interval`, `members` and `baseline` as in scores.json, and the
        table `predictions`.

    Examples
    --------
    The people of the job's test fold stand in for another cohort.

    >>> model = brainscale.run("jobs/abide.yaml").output + "/finetune/autism/model"
    >>> found = brainscale.evaluate(model, "stores/abide", where={"fold": 0})
    >>> found.level, 0 <= found.test["auroc"] <= 1
    ('subject', True)
    """
    from brainscale.inference.evaluate import evaluate_model

    labels = scoring_columns(target, where, group)
    with applying(
        model, data, overrides, place_of(device, workers), allow_code, labels=labels, member=member
    ) as inference:
        return evaluate_model(inference, target, where, merge, group, disjoint)


def _heads_of(url: str) -> dict[tuple[str, str], str]:
    """Finds the folder of RUN/finetune/NAME in each seed and fold. Any other URL has none."""
    from brainscale.training.run_folder import fold_folders

    run, _, name = url.rpartition("/finetune/")
    if not run or "/" in name or not storage.exists(storage.join(run, "job.yaml")):
        return {}
    heads = {}
    for folder in fold_folders(run) or [run]:
        head = storage.join(folder, "finetune", name)
        if not storage.exists(storage.join(head, "predictions.tsv")):
            raise UserError(f"{head} has not been tested. Check the head's name, or finish the run.")
        place = dict(part.split("-", 1) for part in folder.removeprefix(run).split("/")[1:])
        heads[place.get("seed", ""), place.get("fold", "")] = head
    return heads


def explain(
    model: Location,
    data: Data,
    overrides: Sequence[str] = (),
    *,
    out: Location,
    only: str | None = None,
    samples: int = 100,
    steps: int = 32,
    member: str | None = None,
    device: str = "cpu",
    allow_code: bool = False,
) -> list[str]:
    """Maps what a head's predictions rest on, as `brainscale explain` does.

    Parameters
    ----------
    model : str or path
        A head's model folder, or `RUN/finetune/NAME` for the mean and the agreement of its folds and seeds.
    data, overrides, device, allow_code
        As for `predict`.
    out : str or path
        The name that the tables, pictures and images start with.
    only : str, optional
        Keeps the samples that are predicted as this class.
    samples : int
        The most samples to average over, for each model.
    steps : int
        The points along the path of integration.
    member : {"network", "probe", "linear"}, optional
        The one member to explain. Unset, the ensemble and each member get a map.

    Returns
    -------
    list of str
        The files' paths or URLs.

    Examples
    --------
    >>> head = "runs/haxby/finetune/category"
    >>> files = brainscale.explain(head, "stores/haxby", out="map", member="linear", samples=8)
    >>> [name.rsplit("/")[-1] for name in files][:3]
    ['map.tsv', 'map.png', 'map.nii.gz']
    """
    from brainscale.inference.explain import components_of, mean_attribution, tested_by
    from brainscale.report.maps import check_replaceable, write_maps

    if samples < 1 or steps < 2:
        raise UserError("explain needs 1 or more samples, and 2 or more steps.")
    url, name = storage.absolute(str(model)), storage.absolute(str(out))
    check_replaceable(name)
    heads, found = _heads_of(url), {}
    for place, folder in ({key: f"{head}/model" for key, head in heads.items()} or {("", ""): url}).items():
        with applying(folder, data, overrides, device, allow_code, member=member) as inference:
            trained, source = inference.model, inference.source
            indices = np.arange(len(source.samples))
            if heads and len(tested := tested_by(heads[place], source.samples)):
                log.info(f"Explaining {folder} on its test samples")
                indices = tested
            chosen = np.sort(np.random.default_rng(0).permutation(indices)[:samples])
            weights = trained.require_head().weights
            found[place] = mean_attribution(
                trained, source, chosen, only, steps, [member] if member else [*weights]
            )
    answer = answer_of(weights)
    if len(found) > 1:  # each has weights of its own
        answer = f"{answer if member else 'the ensemble'}, as the mean of {len(found)} models"
    return write_maps(name, found, trained.units, components_of(trained), answer)


def export(
    model: Location,
    out: Location,
    *,
    member: str | None = None,
    length: int | None = None,
    onnx: bool = True,
    allow_code: bool = False,
) -> list[str]:
    """Writes a head as a `torch.export` program and an ONNX file, as `brainscale export` does.

    Parameters
    ----------
    model : str or path
        A head's model folder.
    out : str or path
        The folder or URL to write into. Only the files of an earlier export are replaced.
    member : {"network", "probe", "linear"}, optional
        The one member that answers. Unset, the ensemble does.
    length : int, optional
        The time points that samples are padded to. Unset, those of the longest training sample.
    onnx : bool
        Writes model.onnx too, which needs the extra `onnx`.
    allow_code : bool
        As for `load_model`.

    Returns
    -------
    list of str
        The files' paths or URLs.

    Examples
    --------
    >>> model = "runs/haxby/finetune/category/model"
    >>> files = brainscale.export(model, "out", member="linear", onnx=False)
    >>> [name.rsplit("/")[-1] for name in files][:2]
    ['model.pt2', 'units.tsv']
    """
    from brainscale.inference.export import FILES, exported_files
    from brainscale.inference.model_folder import Trained
    from brainscale.report.maps import image_file
    from brainscale.runtime.storage import outputs

    trained, folder = Trained.load(str(model), allow_code, member), storage.absolute(str(out))
    numbers = image_file(np.arange(1, len(trained.units.table) + 1), trained.units)
    files = {f"units{ending}": data for ending, data in numbers.items()}
    for name in (*FILES, *files):
        outputs.check_replaceable(storage.join(folder, name), "export")
    storage.check_writable(folder)
    files = exported_files(trained, length, onnx) | files
    if not onnx:  # an earlier one may be of another model
        storage.remove(storage.join(folder, "model.onnx"))
    for name, data in files.items():
        outputs.write(storage.join(folder, name), data, "export")
    return [storage.join(folder, name) for name in files]
