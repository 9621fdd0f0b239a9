"""All that is needed to build a model again, but for its anatomy and weights."""

import math
from dataclasses import dataclass
from typing import Literal

from brainscale.config.model import BrainMambaConfig, FSTMambaConfig

# Unless the patch size is set, the longest window is cut into about this many patches.
_PATCHES, _SMALLEST_PATCH, _LARGEST_PATCH = 16, 3, 64
_FEWEST_REGIONS, _MOST_REGIONS = 64, 400


@dataclass(frozen=True)
class Shape:
    """What a model needs to know of its training samples."""

    windows: int
    shortest: int
    longest: int
    rate: float | None = None  # in Hz, for EEG and MEG


@dataclass(frozen=True)
class Architecture:
    model: Literal["pretrained", "brainmamba", "fst-mamba", "unit-anomaly"]
    shape: Shape
    config: BrainMambaConfig
    mode: Literal["full", "frozen", "probe"] = "full"
    has_encoder: bool = True
    fst: FSTMambaConfig | None = None
    outputs: int = 0
    # A head learns a standardised target, and answers in its own scale.
    centre: float = 0.0
    scale: float = 1.0


def sized(config: BrainMambaConfig, shape: Shape) -> BrainMambaConfig:
    """With the sizes that were left to the data filled in."""
    patch = min(max(math.ceil(shape.longest / _PATCHES), _SMALLEST_PATCH), _LARGEST_PATCH)
    # A short stretch of fMRI says little of the covariance of many regions. Sensors are best left unpooled.
    regions = _MOST_REGIONS if shape.rate else min(max(2 * shape.longest, _FEWEST_REGIONS), _MOST_REGIONS)
    return config.model_copy(update={"patch": config.patch or patch, "regions": config.regions or regions})
