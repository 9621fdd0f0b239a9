import numpy as np
import pytest
from sklearn import metrics

from brainscale.evaluation.scores import Resamples, score
from brainscale.evaluation.targets import Target


@pytest.mark.parametrize("seed", range(5))
def test_a_resamples_scores_are_scikit_learns_on_the_repeated_rows(seed):
    rng = np.random.default_rng(seed)
    truth, outputs = rng.integers(0, 3, 90).astype(float), rng.dirichlet([1, 1, 1], 90).round(1)
    draws = Resamples.of(np.arange(90) // 3, seed)
    rows = np.repeat(np.arange(90), draws.counts[7][draws.group])
    t, o = truth[rows], outputs[rows]
    found = draws.scores(Target(truth, ["a", "b", "c"], "sample"), truth, outputs)
    found |= draws.scores(Target(truth, None, "sample"), truth, outputs[:, :1])
    assert {name: values[7] for name, values in found.items()} == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(t, o.argmax(1)),
            "balanced_accuracy": metrics.balanced_accuracy_score(t, o.argmax(1)),
            "auroc": np.mean([metrics.roc_auc_score(t == k, o[:, k]) for k in range(3)]),
            "auc_pr": np.mean([metrics.average_precision_score(t == k, o[:, k]) for k in range(3)]),
            "mae": metrics.mean_absolute_error(t, o[:, 0]),
            "mse": metrics.mean_squared_error(t, o[:, 0]),
            "r": np.corrcoef(t, o[:, 0])[0, 1],
        }
    )


def test_constant_predictions_have_no_correlation():
    assert score(Target(np.arange(3.0), None, "sample"), np.arange(3.0), np.full((3, 1), 0.1))["r"] is None


@pytest.mark.parametrize("classes", [["a", "b"], ["a", "b", "c"]])
def test_a_metric_that_needs_an_absent_class_is_undefined(classes):
    truth = np.arange(6.0) % (len(classes) - 1)
    found = score(Target(truth, classes, "sample"), truth, np.eye(len(classes))[truth.astype(int)])
    assert found == {"accuracy": 1, "balanced_accuracy": None, "auroc": None, "auc_pr": None}
