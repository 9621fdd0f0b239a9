"""Whether a stage can start from another run's model, and still be tested fairly."""

from collections.abc import Iterator
from contextlib import contextmanager

from brainscale import storage
from brainscale.config.job import Job
from brainscale.config.loading import differences
from brainscale.config.model import read_model
from brainscale.errors import UserError
from brainscale.inference.membership import require_fair_test
from brainscale.inference.model_config import (
    Config,
    check_modality,
    check_rates,
    check_units_match,
    read_units,
    require_config,
)
from brainscale.jobs.defaults import require_trusted
from brainscale.jobs.folders import PRETRAIN, control_stages, is_finished
from brainscale.jobs.record import begun_stages
from brainscale.models.encoder import encoder_class
from brainscale.shards.cohorts import Cohorts
from brainscale.tasks.base import Parts


@contextmanager
def _blamed_on(key: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{key}: {error}") from error


def check_starts(job: Job, data: Cohorts, pretraining: Cohorts, parts: Parts) -> None:
    """A finished stage no longer needs the model that it started from."""
    if job.pretrain and job.pretrain.init and not is_finished(storage.join(job.output, PRETRAIN)):
        with _blamed_on("pretrain.init"):
            config = _usable(job.pretrain.init, job, pretraining, PRETRAIN)
            _require_same_encoder(config, job.model.model_dump(mode="json", exclude=job.model.stage_keys))
            if job.split:
                require_fair_test(job.pretrain.init, config, data, job.split, parts, job.pretrain.disjoint)
    for name in job.finetune:
        url = job.head(name).init_url
        stages = [f"finetune/{name}", *control_stages(job, name).values()]
        if url and not all(is_finished(storage.join(job.output, stage)) for stage in stages):
            with _blamed_on(f"finetune.{name}.init"):
                config = _usable(url, job, data, stages[0])
                # A setting that no stage would follow is refused, or an ablation would score the whole model.
                if job.pretrain is None and all(job.head(each).init_url for each in job.finetune):
                    changed = job.model.model_dump(
                        mode="json", exclude=job.model.head_keys, exclude_defaults=True
                    )
                    written = {key: changed[key] for key in changed if key in job.model.model_fields_set}
                    _require_same_encoder(config, written)
                if job.split:
                    require_fair_test(url, config, data, job.split, parts, job.head(name).disjoint)


def _usable(url: str, job: Job, data: Cohorts, stage: str) -> Config:
    config = require_config(url)
    if not config["architecture"]["has_encoder"]:
        raise UserError(f"{url} has no encoder. Name a pretrained model, or a head that has one.")
    model = read_model(config["architecture"]["config"])
    require_trusted(job, url, model)
    if "fmri" in (data.modality, config["spec"]["modality"]):  # EEG and MEG may serve each other
        check_modality(config, url, data.modality)
    takes_any_units = encoder_class(model).takes_any_units
    # A stage that began before unknown rates were refused must still resume.
    if not (takes_any_units and stage in begun_stages(job.output)):
        paths, seconds = data.recordings.path.tolist(), data.recordings.repetition_time.to_numpy(float)
        check_rates(config, url, paths, seconds, any_rate=takes_any_units)
    check_units_match(url, read_units(url, config), data.units, takes_any_units)
    return config


def _require_same_encoder(config: Config, own: dict) -> None:
    theirs = read_model(config["architecture"]["config"]).model_dump(mode="json")
    own = {key: value for key, value in own.items() if value is not None}  # None is left to the data
    if changes := differences({key: theirs.get(key) for key in own}, own, "model"):
        raise UserError(f"that model's encoder cannot change: {'; '.join(changes)}. Remove these settings.")
