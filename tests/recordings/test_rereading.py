"""A store never keeps a reading that today's readers, or today's spec, would not give."""

import numpy as np
import pandas as pd

from brainscale.recordings import recording
from brainscale.recordings.formats import series
from tests.support.cohorts import RAW, build, write
from tests.support.formats import spec_for

FRAME = pd.DataFrame(np.random.default_rng(0).standard_normal((9, 3)), columns=list("cab"))


def test_recordings_are_read_again_when_the_reader_or_its_settings_change(tmp_path, monkeypatch):
    write(tmp_path / "sub-1.csv", FRAME.to_csv(index=False))
    write(tmp_path / "units.tsv", "name\na\nb\nc")
    spec = spec_for(tmp_path, "sub-*", clean=RAW, units={"table": "units.tsv"})
    with monkeypatch.context() as earlier:
        earlier.setattr(recording, "_READER_VERSION", 1)
        earlier.setattr(series, "columns_of", lambda *_: None)
        np.testing.assert_allclose(build(spec, source={"allow_failures": 1}).recording(0).T, FRAME, rtol=1e-6)
    np.testing.assert_allclose(build(spec).recording(0).T, FRAME[list("abc")], rtol=1e-6)
    np.testing.assert_allclose(build(spec, source={"by_order": True}).recording(0).T, FRAME, rtol=1e-6)
