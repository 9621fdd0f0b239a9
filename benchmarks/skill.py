"""How pretraining's skill on ABIDE's fold 0 grows with the model and with the data.

Usage: python -m benchmarks.skill

Every model takes the same steps at the same rate, on one thread. The store must have been built.
"""

import numpy as np
import torch

import brainscale
from brainscale.config.job import Pretrain
from brainscale.config.model import BrainMambaConfig
from brainscale.data.cohorts import Cohorts
from brainscale.models.architecture import Architecture
from brainscale.models.building import build_model
from brainscale.models.encoder import sized
from brainscale.models.inputs import average_over
from brainscale.runtime.seeds import derived_seed
from brainscale.training.loader import batch_of, evaluation_batches, training_batches
from brainscale.training.optimizer import learning_rate, parameter_groups
from brainscale.training.stages import shape_of

STAGE = Pretrain(steps=500, lr=0.004, batch_size=16)
PRESETS, PEOPLE = ["tiny", "small", "medium"], [15, 90, 592]


def pretrained(data, samples, preset, train, held_out):
    """The count of parameters, and the metrics on the people who are held out."""

    def batch(indices, seed):
        seeds = [derived_seed(seed, int(index)) for index in indices]
        return batch_of(data, indices, [samples[index] for index in indices], seeds)

    shape = shape_of(data, np.arange(len(data)))
    architecture = Architecture(
        "pretrained", shape, sized(BrainMambaConfig(preset=preset), shape), objective="masked"
    )
    model = build_model(architecture, [data.kind_of(0).units])
    model.prepare(model.encoder.specs[0], average_over(batch(train[[i]], 0) for i in range(len(train))))
    optimizer = torch.optim.AdamW(parameter_groups(model, STAGE), fused=True)
    for step, drawn in enumerate(
        training_batches([train], STAGE.batch_size, 0, range(1, STAGE.steps + 1)), 1
    ):
        model.losses(batch(drawn.indices, drawn.seed))["loss"].mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), STAGE.clip)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(STAGE, step, STAGE.steps) * group["lr_factor"]
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        terms = [model.eval().losses(batch(each.indices, 0)) for each in evaluation_batches([held_out], 16)]
    means = {name: float(torch.cat([each[name] for each in terms]).mean()) for name in terms[0]}
    return sum(each.numel() for each in model.parameters()), model.metrics(means)


def main():
    torch.set_num_threads(1)
    data = Cohorts([brainscale.open_store("stores/abide")])
    samples, is_held_out = [data[index] for index in range(len(data))], data.samples.fold.astype(int) == 0
    train = np.random.default_rng(0).permutation(np.flatnonzero(~is_held_out))
    print(
        "| preset | people | parameters | skill | across units | across units and time |\n" + "|---" * 6 + "|"
    )
    for preset, people in [(each, PEOPLE[-1]) for each in PRESETS] + [
        ("small", each) for each in PEOPLE[:-1]
    ]:
        count, metrics = pretrained(data, samples, preset, train[:people], np.flatnonzero(is_held_out))
        skills = " | ".join(f"{value:.3f}" for value in metrics.values())
        print(f"| `{preset}` | {people} | {count:,} | {skills} |", flush=True)


if __name__ == "__main__":
    main()
