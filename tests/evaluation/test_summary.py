from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from benchmarks.coverage import EFFECT, STUDIES, coverage
from brainscale.config.job import Finetune
from brainscale.evaluation import intervals
from brainscale.evaluation.targets import Target
from brainscale.evaluation.tasks import ColumnTask, Task

REGRESSION = ColumnTask("head", Finetune(target="y"), Target(np.empty(0), None, "sample"))
CLASSES = ColumnTask("head", Finetune(target="y"), Target(np.empty(0), ["a", "b"], "sample", 1))
ERRORS, JITTER = np.random.default_rng(0).uniform(0, 10, (2, 40))


def trials(*offsets, folds=1, errors=ERRORS, groups=None):
    """For each seed, errors that are larger by its offset."""
    found, groups = intervals.Trials(), np.arange(len(errors)) if groups is None else groups
    for seed, offset in enumerate(offsets):
        for fold in range(folds):
            own = errors[rows := groups % folds == fold, None] + offset
            found.add(seed, str(fold), intervals.Tested(REGRESSION, groups[rows], np.zeros(len(own)), own, 7))
    return found


def interval(*offsets, **changes):
    return trials(*offsets, **changes).scores()["interval"]["mae"]


def right_about(truth, task=CLASSES):
    """The intervals of a model that is never wrong."""
    truth = np.array(truth, float)
    trials = intervals.one_test(task, np.arange(len(truth)), truth, np.c_[1 - truth, truth], 0)
    return trials.scores()["interval"]


@pytest.mark.parametrize(
    ("name", "effect", "most"),
    [
        ("100 people, 5 cases, all tested", 0, 1),
        ("100 people, 10 cases, all folds", 0, 1),
        ("10 people, 5 cases, all folds", 0, 1),
        ("6 people with windows, all folds", 0, 1),
        ("20 people, regression, all folds", EFFECT, 1),
        ("200 people, 100 cases, one fold", EFFECT, 0.99),
    ],
)
def test_intervals_hold_the_true_value_in_simulated_studies(name, effect, most):
    """So few studies leave a metric's coverage uncertain by three points. The benchmark runs more."""
    found = coverage(replace(STUDIES[name], effect=effect), 60)
    assert found.given.min() > 0.5 and found.holds.min() > 0.87
    assert found.holds.groupby("of").mean().between(0.92, most).all()


def test_a_difference_is_paired():
    low, high = interval(0)
    assert high - low > 1
    other = trials(0, errors=ERRORS + JITTER / 1000)
    assert trials(0.1).minus(other)["mae"] == pytest.approx([0.095, 0.095], abs=0.002)
    assert trials(0).minus(trials(0))["mae"] == [0, 0]


def test_an_interval_holds_the_noise_of_seeds():
    assert trials(0, 0.5, 3).scores()["seed_spread"]["mae"] == pytest.approx(np.std([0, 0.5, 3], ddof=1))
    errors = ERRORS + (JITTER - JITTER.mean()) / 1e4
    ends = trials(0, 0.5, 3).minus(trials(1, errors=errors))["mae"]
    assert ends == pytest.approx(stats.ttest_1samp([-1, -0.5, 2], 0).confidence_interval(), abs=1e-3)
    assert trials(0, 0.5, 3).minus(trials(1, 1.5, 4, errors=errors))["mae"] == pytest.approx(
        [-1, -1], abs=1e-3
    )


def test_more_windows_of_the_same_people_do_not_narrow_an_interval():
    assert interval(0, errors=ERRORS.repeat(50), groups=np.arange(40).repeat(50)) == pytest.approx(
        interval(0)
    )


def test_folds_of_one_group_give_an_interval_together():
    assert interval(0, folds=40) == pytest.approx(interval(0, folds=2), rel=0.05)


def test_many_groups_are_dealt_into_fewer_with_the_same_interval():
    errors = np.random.default_rng(0).uniform(0, 10, 5000)
    assert np.ptp(interval(0, errors=errors)) == pytest.approx(2 * 1.96 * stats.sem(errors), rel=0.15)


def test_too_few_groups_or_cases_get_no_interval():
    assert interval(0, groups=np.zeros(40)) is interval(0, groups=np.arange(40) % 2) is None
    assert interval(0, groups=np.arange(40) % 3)
    for cases in (1, 2):
        found = right_about([1] * cases + [0] * 18)
        assert found["auroc"] is found["balanced_accuracy"] is None and found["accuracy"]


def test_a_perfect_score_has_an_interval_with_a_width():
    found = right_about([0, 1] * 10)
    assert all(0.7 < low < 0.9 and high == 1 for low, high in found.values())
    assert right_about([0, 1] * 2)["auroc"][0] < 0.5


def test_a_users_metric_gets_an_interval_unless_no_group_changes_it():
    class Own(Task):
        def score(self, truth, outputs):
            return {"right": (outputs[:, 1] == truth).mean(), "accuracy": 100 * outputs[:, 1].mean()}

    found = right_about([0, 1] * 10, Own("head", CLASSES.head, CLASSES.target))
    assert found["right"] is None and found["accuracy"] == pytest.approx([25, 75], abs=2)
