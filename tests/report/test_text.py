import pytest

from brainscale.migrations.model_folders import upgraded_scores
from brainscale.report.text import NO_INTERVAL, findings, number, score_lines, skill_finding


def test_large_scores_stay_apart_and_a_mean_says_what_it_is_over():
    scores = {
        "level": "subject",
        "n": 60,
        "test": {"mse": 123235.033, "r": 0.5},
        "interval": {"mse": [111198.54, 222222.2], "r": None},
        "folds": {"0": {"mse": 1, "r": None}, "1": {"mse": 2, "r": 0.5}},
        "baseline": {"name": "ridge", "test": {"mse": 999999.0, "r": None}},
    }
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in score_lines("iq", scores)}
    assert rows["mse"] == "123235.033 111198.540 to 222222.200 999999.000 2 of 2 folds"
    assert rows["r"] == "0.500 n/a n/a 1 of 2 folds"


def test_a_difference_is_written_as_its_score_is():
    assert (number(-7e-5, "+", 0.79), number(-7e-6, "+", 2e-5)) == ("-0.000", "-7.00e-06")


@pytest.mark.parametrize(("skill", "verdict"), [(0.638, "about as well"), (0.7, "better"), (0.5, "worse")])
def test_a_slight_lead_in_skill_is_not_called_one(skill, verdict):
    assert skill_finding(skill, 0.637).endswith(f"63.7%, so the model does {verdict}.")


@pytest.mark.parametrize(
    ("metric", "ends", "words"),
    [
        ("auroc", [0.01, 0.2], "Pretraining helped the ensemble: AUROC 0.800 against 0.700"),
        ("mae", [0.01, 0.2], "Pretraining did harm"),
        ("auroc", [-0.01, 0.2], "(95% interval -0.010 to +0.200). The interval spans zero."),
        ("auroc", None, "too few test groups"),
        ("own", [0.01, 0.2], "The head differs"),
    ],
)
def test_a_finding_follows_its_interval(metric, ends, words):
    control = {"test": {metric: 0.7}, "difference": {metric: ends}, "is_head": False}
    scores = {"metric": metric, "test": {metric: 0.8}, "interval": {metric: ends}}
    found = findings(scores | {"controls": {"random_encoder": control}})
    assert words in found[0]
    is_untested = found[0].startswith("No verdict on what pretraining added")
    assert is_untested == (NO_INTERVAL in found) == (ends is None)


def test_an_earlier_versions_narrow_interval_gives_no_verdict():
    baseline = {"test": {"auroc": 0.7}, "difference": {"auroc": [0.05, 0.15]}}
    old = {
        "metric": "auroc",
        "test": {"auroc": 0.8},
        "interval": {"auroc": [0.79, 0.81]},
        "baseline": baseline,
    }
    scores = upgraded_scores(old)
    assert scores["interval"] == {"auroc": None} and findings(scores)[0].startswith("No verdict")
    assert upgraded_scores(old | {"members": {}})["interval"] == old["interval"]
