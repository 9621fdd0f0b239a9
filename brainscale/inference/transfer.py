"""Transferring a trained model to other units."""

from dataclasses import replace

import torch

from brainscale.data.units import UnitSet, same_units
from brainscale.errors import UserError
from brainscale.inference.model_config import check_modality, check_units_match
from brainscale.inference.model_folder import Trained
from brainscale.models.architecture import InputSpec
from brainscale.models.building import Model, build_model
from brainscale.models.encoder import Transfer
from brainscale.models.ensemble import Ensemble
from brainscale.models.heads import Head
from brainscale.models.inputs import Average
from brainscale.models.objective import Objective

# Starting a new model from a trained one, whose units may be others.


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


# A trained model as an encoder of other units than its own, as fine-tuning would start from it.


def has_units(model: Trained, units: UnitSet) -> bool:
    return units.modality == model.units.modality and same_units(model.units.table, units.table)


def check_other_units(model: Trained, units: UnitSet) -> None:
    if model.module.encoder is None:
        raise UserError(f"{model.url} has no encoder, and so takes only its own units. Use another model.")
    if "fmri" in (units.modality, model.units.modality):  # EEG and MEG may serve each other
        check_modality(model.config, model.url, units.modality)
    trained = [each.table for each in (model.unit_set, *model.other_units)]
    check_units_match(model.url, trained, units.table, model.takes_any_units)


def embedding_model(model: Trained, spec: InputSpec, average: Average) -> Model:
    """What embeds the samples of `spec`. Only an encoder that is tied to other units reads `average`.

    A head's own layers hold for its own units, so on others its encoder stands alone.
    """
    if has_units(model, spec.units):
        return model.module
    check_other_units(model, spec.units)
    encoder = model.module.encoder
    assert encoder is not None
    if model.takes_any_units:
        return Objective(encoder).eval() if isinstance(model.module, Ensemble) else model.module
    architecture = replace(model.architecture, model="pretrained", shape=spec.shape)
    adapted = build_model(architecture, [spec.units])
    assert isinstance(adapted, Objective)
    load_pretrained(model, adapted, same_cleaning=False)
    adapted.to(model.device).eval()
    adapted.encoder.fit(spec, average)
    return adapted
