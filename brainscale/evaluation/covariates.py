"""What a head's covariates alone can predict. A head that does no better may have learnt just them."""

import re

import numpy as np
import pandas as pd

from brainscale.config.job import Finetune
from brainscale.errors import UserError
from brainscale.evaluation.targets import Target, label_column
from brainscale.recordings.tables import canonical, labels, numbers

# Such columns are names even where they hold numbers.
_NAMES = re.compile(r"(^|_)(site|scanner|cent(er|re)|cohort|batch|fold)(_?(id|code|name|number))?$")
# Up to this many values, such as 0, 1, 2 and `3+`, do as well as categories.
_MOST_CODES = 5


def _holds_numbers(cells: pd.Series) -> bool:
    """Also where a stray word has made it text. As categories, its numbers would predict next to nothing."""
    if pd.api.types.is_numeric_dtype(cells):
        return True
    distinct = pd.Series(cells.dropna().unique(), dtype="str")
    found = pd.to_numeric(distinct.str.replace(",", "."), errors="coerce").astype(float)
    is_number = np.isfinite(found)
    # Text that is all numbers is codes, such as 007.
    return bool(max(_MOST_CODES, len(distinct) / 2) < is_number.sum() < len(distinct))


def read_covariates(name: str, head: Finetune, samples: pd.DataFrame) -> pd.DataFrame:
    """Numbers, or text for categories. The target itself is left out."""
    columns, key = {}, f"finetune.{name}.covariates"
    for wanted in head.covariates:
        cells = label_column(samples, wanted, key)
        if cells.isna().all():
            raise UserError(f"{key}: {cells.name} is blank throughout. Remove it.")
        if canonical(wanted) != canonical(head.target or ""):
            if _NAMES.search(canonical(wanted)) or not _holds_numbers(cells):
                columns[cells.name] = labels(cells).fillna("n/a")
            else:
                columns[cells.name] = numbers(cells.set_axis(samples.path), f"{key}, for").to_numpy()
    return pd.DataFrame(columns, index=samples.index)


def _design_matrix(covariates: pd.DataFrame, fit: np.ndarray) -> np.ndarray:
    """A column for each number and each category. A blank number gets the mean of the fitted samples."""
    numeric = covariates.select_dtypes("number")
    filled = covariates.fillna(numeric.iloc[fit].mean().fillna(0))
    return pd.get_dummies(filled).to_numpy(float)


def covariate_model(
    covariates: pd.DataFrame, target: Target, fit: np.ndarray, test: np.ndarray
) -> tuple[str, np.ndarray]:
    """The method's name, and its probabilities or values for the test samples."""
    from sklearn.linear_model import LogisticRegression, Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    matrix = _design_matrix(covariates, fit)
    estimator = LogisticRegression(max_iter=1000, class_weight="balanced") if target.classes else Ridge()
    model = make_pipeline(StandardScaler(), estimator).fit(matrix[fit], target.values[fit])
    if target.classes is None:
        return "ridge regression", model.predict(matrix[test])[:, None]
    probabilities = np.zeros((len(test), len(target.classes)))
    probabilities[:, estimator.classes_.astype(int)] = model.predict_proba(matrix[test])
    return "logistic regression", probabilities
