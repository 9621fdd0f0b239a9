"""The model card, and models on the Hugging Face Hub."""

import json
import os
import subprocess
import sys

from brainscale.inference.card import model_card
from brainscale.inference.model_folder import Trained
from tests.support.commands import ROOT
from tests.support.hub import hub

FIXTURES = ROOT / "tests/formats/version-2"

ON_THE_HUB = """
import sys, brainscale, pytest
folder, store = sys.argv[1:]
own = brainscale.predict(folder, store)
assert brainscale.predict("hf://lab/model@v1", store).equals(own)
for _ in range(2):
    brainscale.save_model(brainscale.load_model("hf://lab/model@v1"), "hf://lab/new")
assert brainscale.predict("hf://lab/new", store).equals(own)
for url in ("hf://lab/absent", "hf://lab/model@v2", "hf://lab/model"):
    with pytest.raises(brainscale.UserError, match=f"no model at {url}. .* `hf auth login`"):
        brainscale.load_model(url)
with pytest.raises(brainscale.UserError, match="repository not found"):
    brainscale.save_model(brainscale.load_model(folder), "hf://lab/absent")
"""


def test_a_model_goes_to_the_hub_and_back(first_study, tmp_path):
    spec, run = first_study
    folder = run / "finetune/group/model"
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    repositories = {"lab/model": {"main": {}, "v1": files}, "lab/new": {"main": {".gitattributes": b"\n"}}}
    with hub(repositories, tmp_path) as environment:
        command = [sys.executable, "-c", ON_THE_HUB, folder, spec["store"]]
        subprocess.run(command, env=os.environ | environment, check=True)
    assert repositories["lab/new"]["main"].keys() == {".gitattributes", *files} - {"baseline.npz"}


def test_the_hubs_library_reads_the_card(first_study):
    from huggingface_hub import ModelCard

    _, run = first_study
    card = ModelCard.load(run / "finetune/group/model/README.md")
    scores = json.loads((run / "finetune/group/scores.json").read_text())
    assert {each.metric_type: each.metric_value for each in card.data.eval_results} == scores["test"]
    assert card.data.library_name == "brainscale" and card.data.eval_results[0].dataset_name == "first"
    assert all(word in card.text for word in ("classes a, b", "13 of fmri", "baseline", "probe"))
    assert "feature-extraction" in ModelCard.load(run / "pretrain/model/README.md").data.tags
    # This head leaves out a subject by name.
    assert "!= 02" not in (run / "finetune/age/model/README.md").read_text()


def test_names_stay_text_in_a_card():
    model = Trained.load(str(FIXTURES / "brainmamba"))
    card = model_card(model.config | {"classes": ["a\n# <b>x", "```\r![x](y)"]}, model.units.table).decode()
    named = [line for line in card.splitlines() if "<b>x" in line or "![x]" in line]
    assert len(named) == 2 and all(line.startswith("    ") for line in named)
