"""A run's job.yaml is read back as text, whoever wrote it."""

import pytest
import yaml

from brainscale.config.job import load_job
from brainscale.config.loading import escaped
from brainscale.errors import UserError
from brainscale.training.record import written_job

LIVE = "${oc.env:HOME}"


def save(folder, values):
    (folder / "job.yaml").write_text(yaml.safe_dump(values))
    return str(folder)


@pytest.mark.parametrize("text", [LIVE, f"a\\\\{LIVE}", f"\\${{{LIVE}}}", "${output}"])
def test_an_interpolation_is_refused(tmp_path, text):
    with pytest.raises(UserError, match="holds an interpolation"):
        written_job(save(tmp_path, {"output": "run", "provenance": {"stores": [text]}}))
    save(tmp_path, {"data": "store", "output": text, "pretrain": {}, "provenance": {}})
    with pytest.raises(UserError, match="holds an interpolation"):
        load_job(str(tmp_path / "job.yaml"))


@pytest.mark.parametrize("text", [LIVE, f"\\{LIVE}", f"a\\\\{LIVE}\\", "${${", "a\\b$"])
def test_text_that_looks_like_one_comes_back_as_it_was(tmp_path, text):
    spec = {"store": "store", "source": {"root": text, "recordings": "*.npy"}}
    values = {"data": spec, "output": "run", "pretrain": {}, "provenance": {"stores": [text]}}
    assert written_job(save(tmp_path, escaped(values))) == values
    assert load_job(str(tmp_path / "job.yaml")).data.source.root == text
