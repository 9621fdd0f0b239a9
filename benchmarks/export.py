"""How closely an exported head agrees with `predict`: python -m benchmarks.export MODEL STORE [MEMBER]"""

import sys
import tempfile
import time

import numpy as np
import onnxruntime

import brainscale
from brainscale.commands import applying
from brainscale.evaluation.confounds import design_matrix


def main(model: str, store: str, member: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as out:
        start = time.process_time()
        brainscale.export(model, out, member=member, allow_code=True)
        seconds = time.process_time() - start
        session = onnxruntime.InferenceSession(f"{out}/model.onnx")
    table = brainscale.predict(model, store, per_sample=True, member=member, allow_code=True)
    expected = (
        table.filter(regex="^p_") if table.columns.str.startswith("p_").any() else table[["prediction"]]
    )
    shapes, found = {each.name: each.shape for each in session.get_inputs()}, []
    with applying(model, store, (), "cpu", allow_code=True) as inference:
        source = inference.source
        confounds = design_matrix(inference.model.architecture.confounds, source.samples).astype(np.float32)
        for chosen, batch in source.batches(np.arange(len(table))):
            padding = [(0, 0)] * 3 + [(0, shapes["signal"][-1] - batch.signal.shape[-1])]
            arrays = {
                "signal": np.pad(batch.signal, padding),
                "present": batch.present.numpy(),
                "lengths": batch.lengths.numpy(),
                "repetition_time": batch.repetition_time,
                "neighbours": batch.neighbours.long().numpy(),
                "confounds": confounds[chosen],
            }
            found += session.run(["predictions"], {name: arrays[name] for name in shapes})
    error = np.abs(np.concatenate(found) - expected.to_numpy()).max()
    print(f"{len(table)} samples, largest difference {error:.1e}, exported in {seconds:.0f} CPU seconds")


if __name__ == "__main__":
    main(*sys.argv[1:])
