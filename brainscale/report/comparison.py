"""`compare`: finished jobs side by side."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from brainscale.config.job import Finetune, Job
from brainscale.errors import UserError
from brainscale.evaluation.intervals import Scores, Trials
from brainscale.evaluation.targets import Target
from brainscale.evaluation.tasks import TASKS, task_class
from brainscale.inference.model_config import Config, require_config
from brainscale.recordings.tables import canonical, label_key, to_tsv
from brainscale.report import text
from brainscale.report.results import GROUPS, HeadFolder
from brainscale.runtime import storage
from brainscale.training.record import Record, read_record, recorded_split

# Finished jobs side by side: each head's scores, and its difference from a head of an earlier job.

_ROW_NAMES = ["subject", "key", "unit"]


@dataclass(frozen=True)
class FinishedHead:
    run: str  # its job's label
    name: str
    scores: Scores
    config: Config
    settings: Finetune
    folders: dict[tuple[int, str], HeadFolder]  # by seed and fold

    @property
    def question(self) -> list[Any]:
        """Two heads answer one question if this is equal."""
        described = [self.config[key] for key in ("classes", "positive", "level", "names")]
        return [self.settings.task, canonical(self.settings.target or ""), *described]

    @cached_property
    def trials(self) -> Trials:
        trials = Trials()
        for (seed, fold), folder in self.folders.items():
            trials.add(seed, fold, folder.tested(fold, folder.predictions))
        return trials

    @cached_property
    def intervals(self) -> dict[str, list[float] | None]:
        """Worked out anew, since the scores.json of an earlier version has narrower ones."""
        return self.trials.scores()["interval"]

    @property
    def test_groups(self) -> dict[str, set[str]]:
        return {fold: set(tested.groups) for fold, tested in self.trials.folds.items()}

    def truth(self) -> pd.DataFrame:
        """The labels of the test rows, by the rows' names."""
        tables = {fold: folder.predictions for (_, fold), folder in self.folders.items()}
        table = pd.concat(tables.values())
        names = [name for name in _ROW_NAMES if name in table]
        return table.set_index(names).filter(regex="^target(_|$)")


@dataclass(frozen=True)
class FinishedJob:
    label: str
    url: str
    record: Record
    test_groups: dict[str, frozenset[str]]  # by fold
    heads: list[FinishedHead]


@dataclass(frozen=True)
class Pair:
    head: FinishedHead
    against: FinishedHead | None
    difference: dict[str, list[float] | None]  # each metric's interval


def _run_folders(url: str, job: Job) -> dict[tuple[int, str], str]:
    """By seed and fold."""
    assert job.split is not None
    found = {}
    for seed in job.seeds:
        folder = storage.join(url, f"seed-{seed}") if isinstance(job.seed, list) else url
        if job.split.test != "all":
            found[seed, label_key(job.split.test)] = folder
            continue
        for name in storage.names(folder):
            if name.startswith("fold-"):
                found[seed, label_key(name.removeprefix("fold-"))] = storage.join(folder, name)
    return found


def _read_head(
    label: str, url: str, job: Job, name: str, resample_seed: int, allow_code: bool
) -> FinishedHead | None:
    scores_url = storage.join(url, "finetune", name, "scores.json")
    urls = {key: storage.join(folder, "finetune", name) for key, folder in _run_folders(url, job).items()}
    if not storage.exists(scores_url) or not all(
        storage.exists(f"{each}/scores.json") for each in urls.values()
    ):
        return None
    first = next(iter(urls.values()))
    if not storage.exists(storage.join(first, GROUPS)):
        raise UserError(
            f"{url} was scored by version 0.1, against a weaker baseline. Score it again with "
            f"`brainscale run {url}/job.yaml`, which trains nothing."
        )
    config, settings = require_config(storage.join(first, "model")), job.finetune[name]
    if settings.task not in TASKS and not allow_code:
        raise UserError(
            f"{url} is scored by the class {settings.task}, and importing it would run its code. "
            "If you trust that code, pass --allow-code."
        )
    target = Target(np.empty(0), config["classes"], config["level"], config["positive"], config["names"])
    task = task_class(settings.task)(name, settings, target)
    folders = {key: HeadFolder(each, task, resample_seed) for key, each in urls.items()}
    return FinishedHead(label, name, storage.read_json(scores_url), config, settings, folders)


def _labels(urls: list[str]) -> list[str]:
    """The fewest last parts of the URLs that tell them apart."""
    if len(set(urls)) < len(urls):
        raise UserError("A run is named twice. Name each once.")
    parts = 1
    while len({tuple(url.split("/")[-parts:]) for url in urls}) < len(urls):
        parts += 1
    return [storage.redact("/".join(url.split("/")[-parts:])) for url in urls]


def read_jobs(urls: Sequence[str], allow_code: bool = False) -> list[FinishedJob]:
    """Refuses jobs that did not test the same groups in the same folds."""
    urls = [storage.absolute(url).rstrip("/") for url in urls]
    jobs: list[FinishedJob] = []
    for label, url in zip(_labels(urls), urls, strict=True):
        record = read_record(url)
        if record is None or record.job.split is None:
            raise UserError(f"{url} has no scores. Name the output of a job that has a split and has run.")
        # All are resampled alike, whatever their own seeds.
        seed = (jobs[0].record if jobs else record).job.split_seed
        heads = [_read_head(label, url, record.job, name, seed, allow_code) for name in record.job.finetune]
        if not any(heads):
            raise UserError(f"{url} has no head that is finished in every fold and seed. Run its job first.")
        splits = {fold: recorded_split(each) for (_, fold), each in _run_folders(url, record.job).items()}
        groups = {
            fold: frozenset(table.group[table.split == "test"])
            for fold, table in splits.items()
            if table is not None
        }
        jobs.append(FinishedJob(label, url, record, groups, [head for head in heads if head]))
        _check_same_split(jobs[0], jobs[-1])
    return jobs


def _check_same_split(first: FinishedJob, other: FinishedJob) -> None:
    columns = {canonical(job.record.job.split.group) for job in (first, other) if job.record.job.split}
    if len(columns) > 1 or first.test_groups != other.test_groups:
        raise UserError(
            f"{first.url} and {other.url} have different splits, so their scores cannot be paired. "
            "Give both the same data, the same first head and the same split, with split.seed set."
        )


def _check_same_labels(first: FinishedHead, other: FinishedHead) -> None:
    ours, theirs = first.truth().align(other.truth(), join="inner")
    if changed := int((ours != theirs).any(axis=1).sum()):
        raise UserError(
            f"{first.run}/{first.name} and {other.run}/{other.name} have different labels for {changed} test "
            "row(s), so their scores cannot be paired. Run both jobs again on the same labels."
        )


def pairs(jobs: Sequence[FinishedJob]) -> Iterator[Pair]:
    """Each head, against the earliest head of an earlier job that answers its question on the same groups.

    One of the same name comes first.
    """
    earlier: list[FinishedHead] = []
    for job in jobs:
        for head in job.heads:
            alike = [
                each
                for each in earlier
                if each.question == head.question and each.test_groups == head.test_groups
            ]
            if not alike:
                yield Pair(head, None, {})
                continue
            against = next((each for each in alike if each.name == head.name), alike[0])
            _check_same_labels(against, head)
            yield Pair(head, against, head.trials.minus(against.trials))
        earlier += job.heads


# The tables of `compare`, for the console or as CSV, Markdown or LaTeX.

Table = list[list[str]]
# These say where and how a job ran, and decide no result.
_IGNORED = re.compile(
    r"output|provenance|track|compute\.(?!precision$).*|data(\.\d+)?\.(store|source\.root)"
    r"|.*\.(checkpoint_every|keep_last|keep_every)"
)
_NOTE = f"Brackets hold 95% intervals. A difference is paired by test group. {text.NO_INTERVAL}"
_TEX = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a row's end, LaTeX would read it as an argument
    "*": "{*}",
}


def _spelled(value: Any) -> str:
    if value is None:
        return "none"
    if isinstance(value, dict):
        return "yes"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _differing(key: str, values: dict[str, Any]) -> Iterator[tuple[str, dict[str, str]]]:
    """The dotted keys that differ, from each job's value. A section that a job lacks gets one row."""
    if _IGNORED.fullmatch(key):
        return
    if key == "data" and all(isinstance(value, list) for value in values.values()):
        values = {label: dict(enumerate(value)) for label, value in values.items()}
    spelled = {label: _spelled(value) for label, value in values.items()}
    if len(set(spelled.values())) > 1:
        yield key, spelled
    sections = {label: value for label, value in values.items() if isinstance(value, dict)}
    for name in dict.fromkeys(name for section in sections.values() for name in section):
        inner = {label: section.get(name) for label, section in sections.items()}
        yield from _differing(f"{key}.{name}" if key else name, inner)


def differing_settings(jobs: Sequence[FinishedJob]) -> dict[str, dict[str, str]]:
    """By key and job. They include what a head took from its start, which its job does not say."""
    values = {
        job.label: job.record.job.model_dump(mode="json") | {"store version": job.record.provenance.store}
        for job in jobs
    }
    found = dict(_differing("", values))
    heads = [head for job in jobs for head in job.heads]
    for name in dict.fromkeys(head.name for head in heads):
        built = {head.run: head.config["architecture"]["config"] for head in heads if head.name == name}
        for key, spelled in _differing("model", built):
            if not spelled.items() <= found.get(key, {}).items():
                found[f"{key}, as built for {name}"] = spelled
    for head in heads:
        for key, each in head.config.get("inherited", {}).items():
            row = found.setdefault(f"model.{key}, as built for {head.name}", {})
            row[head.run] = f"{_spelled(each['value'])} (inherited; {_spelled(each['scratch'])} from scratch)"
    return found


def _with_interval(value: float | None, ends: list[float] | None, sign: str = "") -> str:
    brackets = f" [{', '.join(text.number(end, sign) for end in ends)}]" if ends else ""
    return text.number(value, sign) + brackets


def _score_table(pairs: Sequence[Pair], metric: str | None) -> Table:
    rows = []
    for pair in pairs:
        scores = pair.head.scores
        shown = (
            metric if metric and metric in scores["test"] else (pair.against or pair.head).scores["metric"]
        )
        row = {
            "Head": pair.head.name,
            "Run": pair.head.run,
            "Metric": text.METRICS.get(shown, shown),
            "n": str(scores["n"]),
            "Score": _with_interval(scores["test"][shown], pair.head.intervals[shown]),
            "Mean over": text.mean_over(scores, shown) if "folds" in scores else "",
            "SD of seeds": text.number(scores["seed_spread"][shown]) if "seeds" in scores else "",
            "Baseline": text.number(scores["baseline"]["test"][shown]),
        }
        if pair.against:
            change = text.difference(scores, pair.against.scores, shown)
            row["Against"] = pair.against.run + f"/{pair.against.name}" * (
                pair.against.name != pair.head.name
            )
            row["Difference"] = _with_interval(change, pair.difference[shown], "+")
        rows.append(row)
    table = pd.DataFrame(rows).fillna("")
    table = table.iloc[pd.factorize(table.Head)[0].argsort(kind="stable")].loc[:, (table != "").any()]
    return [list(table.columns), *table.to_numpy().tolist()]


def _tables(jobs: Sequence[FinishedJob], pairs: Sequence[Pair], metric: str | None) -> list[Table]:
    known = dict.fromkeys(name for pair in pairs for name in pair.head.scores["test"])
    if metric is not None and metric not in known:
        raise UserError(f"--metric: no head has {metric}. Use one of {', '.join(known)}.")
    labels = [job.label for job in jobs]
    settings = [
        [key, *(row.get(label, "") for label in labels)] for key, row in differing_settings(jobs).items()
    ]
    return [_score_table(pairs, metric), *([[["Setting", *labels], *settings]] if settings else [])]


def console(jobs: Sequence[FinishedJob], pairs: Sequence[Pair], metric: str | None, notes: list[str]) -> str:
    blocks = ["\n".join(text.aligned(table, len(table[0]))) for table in _tables(jobs, pairs, metric)]
    return "\n\n".join([*blocks, _NOTE, *notes])


def markdown(jobs: Sequence[FinishedJob], pairs: Sequence[Pair], metric: str | None, notes: list[str]) -> str:
    def escaped(cell: str) -> str:
        return re.sub(r"[\\`*|<>&~$]|(?<!\w)_|_(?!\w)|(?<=\])[(\[]", r"\\\g<0>", " ".join(cell.split()))

    blocks = []
    for header, *body in _tables(jobs, pairs, metric):
        rows = [header, ["---"] * len(header), *body]
        blocks.append("\n".join(f"| {' | '.join(map(escaped, row))} |" for row in rows))
    return "\n\n".join([*blocks, _NOTE, *map(escaped, notes)]) + "\n"


def latex(jobs: Sequence[FinishedJob], pairs: Sequence[Pair], metric: str | None, notes: list[str]) -> str:
    """Tables in the style of booktabs, to be read in with \\input."""

    def escaped(cell: str) -> str:
        return " ".join(cell.split()).translate(str.maketrans(_TEX))

    blocks = []
    for table in _tables(jobs, pairs, metric):
        header, *body = (" & ".join(map(escaped, row)) + r" \\" for row in table)
        begin = rf"\begin{{tabular}}{{{'l' * len(table[0])}}}"
        lines = [begin, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
        blocks.append("\n".join(lines))
    return "\n\n".join([*blocks, *map(escaped, [_NOTE, *notes])]) + "\n"


def csv(jobs: Sequence[FinishedJob], pairs: Sequence[Pair], metric: str | None, notes: list[str]) -> str:
    """A row for each head and metric, with unrounded numbers, and a column for each setting that differs."""
    settings, rows = differing_settings(jobs), []
    for pair in pairs:
        scores, against = pair.head.scores, pair.against
        for name in scores["test"] if metric not in scores["test"] else [str(metric)]:
            low, high = pair.head.intervals[name] or (None, None)
            difference_low, difference_high = pair.difference.get(name) or (None, None)
            row = {
                "run": pair.head.run,
                "head": pair.head.name,
                "metric": name,
                "n": scores["n"],
                "score": scores["test"][name],
                "low": low,
                "high": high,
                "seed_sd": scores.get("seed_spread", {}).get(name),
                "baseline": scores["baseline"]["test"][name],
                "against": against and f"{against.run}/{against.name}",
                "difference": against and text.difference(scores, against.scores, name),
                "difference_low": difference_low,
                "difference_high": difference_high,
            }
            row |= {key: values.get(pair.head.run) for key, values in settings.items()}
            rows.append(row | ({"notes": " ".join(notes)} if notes else {}))
    # By way of our TSV, which keeps a spreadsheet from running the users' text.
    cells = pd.read_csv(io.BytesIO(to_tsv(pd.DataFrame(rows))), sep="\t", dtype="str", keep_default_na=False)
    return cells.replace("n/a", "").to_csv(index=False)


FORMATS = {".csv": csv, ".md": markdown, ".tex": latex}
