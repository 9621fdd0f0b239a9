"""Ridge regression on FST-Mamba's own input, for autism in ABIDE and on all folds.

Usage: python -m benchmarks.fst_ridge

`benchmarks.results abide` must have built the store, and gives FST-Mamba's score on the same folds.
"""

import numpy as np
from sklearn.linear_model import RidgeClassifierCV
from sklearn.model_selection import PredefinedSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.cohorts import cohort
from brainscale.config.model import BrainMambaConfig, FSTMambaConfig
from brainscale.models.anatomy import Anatomy, ConnectivityMeans
from brainscale.models.inputs import Batch


def main():
    data = cohort("abide")
    anatomy = Anatomy.of(data.store.kinds[0].units, components=BrainMambaConfig().components)
    batches = (Batch.of([data.store[index]]) for index in data.indices)
    means = (ConnectivityMeans.of(batch, anatomy, FSTMambaConfig().window) for batch in batches)
    cells = np.stack([each.cells.flatten().double().numpy() for each in means])
    ridge = make_pipeline(StandardScaler(), RidgeClassifierCV(np.logspace(1, 6, 11)))
    scores = cross_val_score(ridge, cells, data.labels, scoring="roc_auc", cv=PredefinedSplit(data.folds))
    print(f"AUROC {scores.mean():.3f}, and by fold {scores.round(3)}")


if __name__ == "__main__":
    main()
