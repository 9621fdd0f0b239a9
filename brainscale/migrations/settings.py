"""Reads the settings that earlier releases stored with runs, checkpoints and models."""

from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from brainscale.config.loading import Text
from brainscale.config.model import BrainMambaConfig, Fraction, FSTMambaConfig, ModelConfig, PaperConfig
from brainscale.runtime import storage

if TYPE_CHECKING:
    from brainscale.config.job import Finetune

Values = dict[str, Any]
_ADDITIONS = ("profiles", "whitening", "unit_embeddings", "unit_readout", "linear_path")
# The parts of the default encoder that came with version 0.3.
_SWITCHED_OFF = {
    "instance_norm": False,
    "spectra": False,
    "feature_noise": 0.0,
    "unit_lr": 1.0,
    "most_offsets": 20_000,
    "spatial_filters": False,
    "region_graph": False,
}


class PerUnitConfig(PaperConfig):
    """The encoder of version 0.1: the paper's, with additions that `preset: paper` switched off."""

    presets: ClassVar = {
        "tiny": {"width": 16, "bottleneck": 8},
        "base": {"width": 128, "layers": 4, "bottleneck": 128},
        "large": {"width": 256, "layers": 8, "bottleneck": 512},
        "paper": {
            **dict.fromkeys(_ADDITIONS, False),
            **{"width": 64, "bottleneck": 64, "mixer": "replace", "messages": "sum", "pooling": "last"},
            **{"reconstruction": 0, "contrastive": 1, "dropout": 0},
        },
    }
    head_keys: ClassVar[set[str]] = PaperConfig.head_keys | {"unit_readout"}
    objective_keys: ClassVar[set[str]] = PaperConfig.objective_keys | {
        "contrastive",
        "reconstruction",
        "noise",
    }

    preset: Literal["tiny", "small", "base", "large", "paper"] = "small"  # type: ignore[assignment]
    encoder: Text = "per-unit"
    width: PositiveInt = 32
    bottleneck: PositiveInt = 16
    linear_path: bool = True
    dropout: Fraction = 0.1
    messages: Literal["mean", "sum", "none"] = "mean"  # type: ignore[assignment]
    mixer: Literal["residual", "replace", "none"] = "residual"  # type: ignore[assignment]
    pooling: Literal["mean", "last"] = "mean"
    profiles: bool = True
    whitening: bool = True
    unit_embeddings: bool = True
    unit_readout: bool = True
    contrastive: float = Field(default=0.1, ge=0)
    reconstruction: float = Field(default=5.0, ge=0)
    noise: float = Field(default=0.7, ge=0)

    @model_validator(mode="after")
    def _has_a_loss(self) -> Self:
        if not (self.contrastive or self.reconstruction):
            raise ValueError("contrastive and reconstruction are both 0. Give one of them a weight.")
        if self.reconstruction and not self.whitening:
            raise ValueError("reconstruction needs whitening. Switch it on, or reconstruction off.")
        return self


# Version 0.1 did not record which keys the user wrote. A value that was its default counts as unwritten.
_STAGE = {"batch_size": 16, "lr": 0.001, "weight_decay": 0.05, "warmup": 0.05, "clip": 1.0}
PRETRAIN_DEFAULTS = _STAGE | {"objective": "contrastive", "steps": 1000, "validate_every": 50}
HEAD_DEFAULTS = _STAGE | {"epochs": 20, "balance": True, "corrupt": 0.05, "loss": "squared", "refit": False}


def model_defaults(stored: Values) -> Values:
    """Gives the values that earlier releases meant by the unset keys of a stored `model`."""
    if stored["encoder"] != "per-unit":
        return {key: value for key, value in _SWITCHED_OFF.items() if key in stored}
    return PerUnitConfig(preset=stored["preset"]).model_dump(mode="json", exclude={"preset"})


def upgraded_model(stored: Values) -> Values:
    """Brings a stored `model` up to date. Before version 0.3, it held the keys of all encoders."""
    if "noise" not in stored:
        return stored
    encoder = stored.get("encoder", "per-unit")
    configs: dict[str, type[ModelConfig]] = {"per-unit": PerUnitConfig, "sources": BrainMambaConfig}
    keys = configs.get(encoder, ModelConfig).model_fields
    return {key: value for key, value in (stored | _SWITCHED_OFF).items() if key in keys} | {
        "encoder": encoder
    }


def upgraded_fst(stored: Values) -> Values:
    """Before version 0.3, no preset of FST-Mamba had weights for each connection."""
    return stored | {"connections": False}


def for_begun_head(head: "Finetune", stored: Values) -> "Finetune":
    """A head that began without `fst.connections` goes on without them, whatever its preset has now."""
    written = head.fst.model_dump(exclude_unset=True)
    if not stored.get("fst") or stored["fst"]["connections"] or "connections" in written:
        return head
    preset = {"preset": "paper"} if head.fst.preset == "base" else {}
    return head.model_copy(update={"fst": FSTMambaConfig(**upgraded_fst(written | preset))})


def _upgraded_head(head: Values, job: Values) -> Values:
    """Writes out what the keys that were left unset meant."""
    scratch = head["init"] == "scratch" or (head["init"] == "pretrained" and not job.get("pretrain"))
    meant = {"mode": "full" if scratch else "frozen", "encoder_lr": 1.0 if scratch else 0.1, "refit": False}
    if head["task"] == "classification":
        meant["loss"] = "cross-entropy" if job["model"]["preset"] == "paper" else "squared"
    head = head | {key: value for key, value in meant.items() if head.get(key) is None}
    return head | {"fst": upgraded_fst(head["fst"])} if head.get("fst") else head


def upgraded(stored: Values) -> Values:
    """Brings a run's job.yaml, or a stage's settings, up to date."""
    found = dict(stored)
    if not (isinstance(stored.get("model"), dict) and "noise" in stored["model"]):
        return stored
    found["model"] = upgraded_model(stored["model"])
    if isinstance(stored.get("pretrain"), dict):
        found["pretrain"] = {"objective": "contrastive"} | stored["pretrain"]
    if isinstance(stored.get("finetune"), dict):
        found["finetune"] = {name: _upgraded_head(head, stored) for name, head in stored["finetune"].items()}
    return found


def for_begun_run(job: Values) -> Values:
    """A key of `per-unit` used to select that encoder. A run that began so goes on with it."""
    model, output = job.get("model"), job.get("output")
    if not (isinstance(model, dict) and isinstance(output, str)) or "encoder" in model:
        return job
    own = PaperConfig if model.get("preset") == "paper" else BrainMambaConfig
    selects = (model.keys() - own.model_fields.keys()) & PerUnitConfig.model_fields.keys()
    if selects and {"pretrain", "finetune"} & set(storage.names(storage.absolute(output))):
        return job | {"model": model | {"encoder": "per-unit"}}
    return job
