"""Starting a new model from a trained one, whose units may be others."""

from dataclasses import replace

import torch

from brainscale.inference.model_folder import Trained
from brainscale.models.encoder import Transfer
from brainscale.models.ensemble import Ensemble
from brainscale.models.heads import Head
from brainscale.models.objective import Objective


@torch.no_grad()
def load_pretrained(source: Trained, model: Head | Objective, same_cleaning: bool) -> Transfer:
    """The encoder takes what it can. Beyond it, a head takes its readout or decoder, and an objective all.

    `loaded` names the model's parameters, and `fitted` says whether the encoder needs no `fit`.
    """
    theirs = source.module.encoder
    assert theirs is not None and model.encoder is not None
    transfer = model.encoder.load_from(theirs, same_cleaning)
    loaded = [f"encoder.{name}" for name in transfer.loaded]
    trained = source.module.network if isinstance(source.module, Ensemble) else source.module
    old = dict(trained.named_parameters())
    new = dict(model.named_parameters())
    for name, weight in new.items():
        if isinstance(model, Head):
            wanted = name.startswith(("readout.", "decoder."))
        else:
            wanted = not name.startswith("encoder.")
        if wanted and name in old and old[name].shape == weight.shape:
            weight.copy_(old[name])
            loaded.append(name)
    fresh = (name.split(".") for name in new if name not in loaded)
    parts = list(dict.fromkeys(".".join(name[: 2 if name[0] == "encoder" else 1]) for name in fresh))
    sentences = [
        f"loaded {sum(new[name].numel() for name in loaded):,} weights from {source.url}.",
        transfer.summary,
        f"New parts: {', '.join(parts) or 'none'}.",
    ]
    return replace(transfer, loaded=loaded, summary=" ".join(filter(None, sentences)))
