"""The tables of `compare`, for the console or as CSV, Markdown or LaTeX."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from brainscale.errors import UserError
from brainscale.jobs.pairing import FinishedJob, Pair
from brainscale.recordings.tables import to_tsv
from brainscale.report import text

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
