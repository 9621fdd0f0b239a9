"""A trained model as an encoder of other units than its own, as fine-tuning would start from it."""

from dataclasses import replace

from brainscale.errors import UserError
from brainscale.features.components import same_units
from brainscale.features.unit_sets import UnitSet
from brainscale.inference.model_config import check_modality, check_units_match
from brainscale.inference.model_folder import Trained
from brainscale.inference.transfer import load_pretrained
from brainscale.models.architecture import InputSpec
from brainscale.models.building import Model, build_model
from brainscale.models.ensemble import Ensemble
from brainscale.models.inputs import Average
from brainscale.models.objective import Objective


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
