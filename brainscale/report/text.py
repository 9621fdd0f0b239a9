"""Scores in words and aligned columns. The console imports this, so it loads no library."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

Scores = dict[str, Any]

METRICS = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "auroc": "AUROC",
    "auc_pr": "AUC-PR",
    "mae": "mean absolute error",
    "mse": "mean squared error",
    "r": "correlation",
}
LOWER_IS_BETTER = ("mae", "mse")
_WIDTH = 100
NO_INTERVAL = (
    "A score has no interval where the test has too few groups, or too few of one class, to allow one."
)


def number(value: float | None, sign: str = "", score: float | None = None) -> str:
    """Three decimals, or three digits of a number so small that decimals would hide it.

    A difference is written in the same way as the `score` that it is taken from.
    """
    if value is None:
        return "n/a"
    size = abs(value if score is None else max(value, score, key=abs))
    return f"{value:{sign}.2e}" if 0 < size < 1e-4 or size >= 1e9 else f"{value:{sign}.3f}"


def interval(ends: list[float] | None, sign: str = "", score: float | None = None) -> str:
    return " to ".join(number(end, sign, score) for end in ends) if ends else "n/a"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def skill_finding(skill: float, linear: float | None) -> str:
    """Skills have no interval, so a lead of less than one point is not called one."""
    found = f"On held-out samples, the model explains {skill:.1%} of the variance of hidden values."
    if linear is None:
        return found
    verdict = "about as well" if abs(skill - linear) < 0.01 else "better" if skill > linear else "worse"
    return f"{found} A linear predictor explains {linear:.1%}, so the model does {verdict}."


def aligned(rows: Sequence[Sequence[str]], names: int = 1) -> list[str]:
    """Each column is as wide as its widest cell. The first `names` columns are text, and the rest numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [cell.ljust(widths[k]) if k < names else cell.rjust(widths[k]) for k, cell in enumerate(row)]
        lines.append("   ".join(cells).rstrip())
    return lines


def answer_of(weights: dict[str, float]) -> str:
    """Says which member a model's answer is, or how the ensemble weighs them."""
    if [weight for weight in weights.values() if weight] == [1]:
        return f"the {max(weights, key=weights.__getitem__)} member"
    shares = ", ".join(f"{name} {weight:.2f}" for name, weight in weights.items())
    return f"the ensemble ({shares})" if weights else "the ensemble"


def weights_of(scores: Scores) -> dict[str, float]:
    return {name: member["weight"] for name, member in scores.get("members", {}).items()}


def title_of(scores: Scores) -> str:
    """Names the column or row of a head's own scores."""
    return next(iter(members)) if len(members := scores.get("members", {})) == 1 else "ensemble"


def others_of(scores: Scores) -> dict[str, Scores]:
    """Gives what a head is scored against, by name: its members, the simpler methods, and its controls."""
    found = dict(members) if len(members := scores.get("members", {})) > 1 else {}
    found |= {method: scores[method] for method in ("baseline", "covariates") if method in scores}
    return found | {name: each for name, each in scores.get("controls", {}).items() if not each["is_head"]}


def extent(scores: Scores) -> str:
    """What was tested, and what the scores are means over."""
    text = f"{scores['n']} test {scores['level']}s"
    if "folds" in scores:
        text += f" in {len(scores['folds'])} folds"
    if "seeds" in scores:
        text += f", mean of {len(scores['seeds'])} seeds"
    return text


def mean_over(scores: Scores, metric: str) -> str:
    defined = sum(fold[metric] is not None for fold in scores["folds"].values())
    return f"{defined} of {len(scores['folds'])} folds"


def difference(own: Scores, other: Scores, metric: str) -> float | None:
    first, second = other.get("reference", own)["test"][metric], other["test"][metric]
    if first is None or second is None:
        return None
    return 0.0 if math.isclose(first, second, rel_tol=1e-12) else first - second


class _Verdicts(NamedTuple):
    better: str
    worse: str
    neither: str
    untested: str


def _finding(scores: Scores, other: Scores, against: str, verdicts: _Verdicts) -> str:
    metric = scores["metric"]
    label, change = METRICS.get(metric, metric), difference(scores, other, metric)
    if change is None:
        return f"The {label} is undefined, so the head cannot be compared with {against}."
    own, ends = other.get("reference", scores)["test"][metric], other["difference"][metric]
    facts = f"{label} {number(own)} against {number(other['test'][metric])} for {against}"
    facts += f", a difference of {number(change, '+', own)}"
    if "outdated" in scores:
        cause = "An earlier version scored this. Run its job again for an interval."
        return f"{verdicts.untested}: {facts}. {cause}"
    if ends is None:
        cause = "There are too few test groups, or too few of one class, for an interval."
        return f"{verdicts.untested}: {facts}. {cause}"
    facts += f" (95% interval {interval(ends, '+', own)})"
    if ends[0] <= 0 <= ends[1]:
        return f"{verdicts.neither}: {facts}. The interval spans zero."
    if metric not in METRICS:  # a task's own, of which we do not know whether more is better
        return f"The head differs: {facts}."
    better = (ends[0] > 0) != (metric in LOWER_IS_BETTER)
    return f"{verdicts.better if better else verdicts.worse}: {facts}."


def _lead(subject: str) -> _Verdicts:
    return _Verdicts(
        f"{subject} beats its baseline",
        f"{subject} does worse than its baseline",
        f"{subject} is not shown to differ from its baseline",
        f"No verdict on {subject.lower()}",
    )


def _credit(part: str, whom: str) -> _Verdicts:
    return _Verdicts(
        f"{part} helped {whom}",
        f"{part} did harm to {whom}",
        f"{part} added nothing to {whom} that this test can show",
        f"No verdict on what {part.lower()} added to {whom}",
    )


def findings(scores: Scores) -> list[str]:
    """Says in plain words whether the head and its network beat the baseline, and what each part added."""
    found, head = [], f"the {title_of(scores)}"
    if len(scores.get("members", ())) > 1:
        found.append(f"The answer is that of {answer_of(weights_of(scores))}.")
    if "confounds" in scores:
        found.append(
            f"Every member and the baseline are rid of the confounds: {', '.join(scores['confounds'])}."
        )
    if "p_value" in scores:
        count, metric = len(scores["permutations"]), scores["metric"]
        found.append(
            f"Against {counted(count, 'permutation')} of the labels, the {METRICS[metric]} has "
            f"p = {scores['p_value']:.3g}. The least that they can give is {1 / (count + 1):.3g}."
        )
    if "baseline" in scores and "metric" in scores:
        found.append(_finding(scores, scores["baseline"], "the baseline", _lead(head.capitalize())))
        if alone := scores["baseline"].get("network"):
            found.append(_finding(scores, alone, "the baseline", _lead("The network alone")))
    controls = scores.get("controls", {})
    if (random := controls.get("random_encoder")) and random["is_head"]:
        found.append("The head has no pretraining, so random_encoder is the head itself.")
    elif random:
        found.append(_finding(scores, random, "the same from random weights", _credit("Pretraining", head)))
        if alone := random.get("network"):
            found.append(
                _finding(scores, alone, "the same from random weights", _credit("Pretraining", "the network"))
            )
    if no_scans := controls.get("no_scans"):
        verdicts = _credit("The scans", f"the {no_scans['reference']['name']}")
        found.append(_finding(scores, no_scans, "the same with MLPs in their place", verdicts))
    if any(ends is None and scores["test"][name] is not None for name, ends in scores["interval"].items()):
        found.append(NO_INTERVAL)
    if "controls" in scores and "seeds" not in scores:
        found.append("The intervals leave out the noise of training, because the job lists only one seed.")
    if "left_out" in scores:
        found.append(
            f"{scores['left_out']} test row(s) are not scored, because their group shares a recording with "
            "one that was trained on."
        )
    return found


def score_lines(name: str, scores: Scores) -> list[str]:
    others = others_of(scores)
    rows = []
    for metric, value in scores["test"].items():
        row = {
            "": metric,
            title_of(scores): number(value),
            "95% interval": interval(scores["interval"][metric]),
        }
        if "seeds" in scores:
            row["SD of seeds"] = number(scores["seed_spread"][metric])
        row |= {method: number(each["test"][metric]) for method, each in others.items()}
        if "folds" in scores:
            row["mean over"] = mean_over(scores, metric)
        rows.append(row)
    lines = [f"{method}: {each['name']}" for method, each in others.items() if "name" in each]
    lines += aligned([list(rows[0]), *(list(row.values()) for row in rows)])
    for finding in findings(scores):
        lines += textwrap.wrap(finding, _WIDTH, subsequent_indent="  ")
    return [f"{name}: {extent(scores)}", *(f"  {line}" for line in lines)]
