"""Reads model folders of versions 1 and 2, in which a head held its linear models within its network."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from brainscale.migrations.settings import Values, upgraded_fst, upgraded_model

# Each name that begins as on the left was stored with one of the beginnings on the right.
_MOVED = {
    "encoder.frontend.": ["frontend."],
    "network.": [""],
    "network.encoder.frontend.": ["frontend."],
    "network.own_frontend.": ["frontend."],
    "network.anatomy.": ["own_frontend.anatomy.", "encoder.frontend.anatomy.", "frontend.anatomy."],
    "linear.": ["stack."],
    "linear.features.": ["own_frontend."],
    "probe.features.": ["probe."],
    "probe.features.scales": ["encoder.scales"],
    "probe.features.prototypes.": ["encoder.states.0."],
}


def _joint_readouts(architecture: Values) -> list[str]:
    """The linear readouts that trained beside a head's layers."""
    config, model = architecture["config"], architecture["model"]
    if model == "linear":
        return ["means", "tangent"]
    if (
        architecture.get("stacked")
        or model in ("pretrained", "unit-anomaly")
        or architecture["mode"] == "probe"
    ):
        return []
    views = ["views"] * (model == "brainmamba" and config["unit_readout"])
    return views + ["means", "tangent"] * config["linear_path"]


def upgraded_config(config: Values) -> Values:
    """Brings a config.json up to date, but for `format_version`, which still describes its weights."""
    old = config["architecture"]
    if config["format_version"] == 1:  # which did not name its one objective, or its task
        heads = config["settings"].get("finetune", {}).values()
        task = next((head["task"] for head in heads), None)
        old = old | {"objective": None if heads else "contrastive", "task": task}
        config = config | {"other_modalities": [], "names": []}
    has = {"probe": old.get("has_probe"), "linear": old.get("stacked") and old["config"]["linear_path"]}
    architecture = {key: value for key, value in old.items() if key not in ("stacked", "has_probe")} | {
        "config": upgraded_model(old["config"]),
        "fst": old["fst"] and upgraded_fst(old["fst"]),
        # Their weights lie among the tensors, where `member_weights` finds them.
        "members": {"network": 1.0} | {name: 0.0 for name in has if has[name]},
        "joint_readouts": _joint_readouts(old),
    }
    return config | {"architecture": architecture}


def stored_blocks(stored: Collection[str]) -> tuple[str, ...]:
    """The blocks that the linear model read, from the names of the stored tensors."""
    means, tangent = (f"own_frontend.{name}" in stored for name in ("evoked.level", "tangent.root"))
    return ("means",) * means + ("tangent",) * tangent + ("time course",)


def member_weights(stored: Collection[str], read: Callable[[str], Any]) -> dict[str, float]:
    """The probe was added to the layers, and the linear model to their sum, each with a pair of shares."""
    weights = {"network": 1.0}
    for member, name in (("probe", "probe.shares"), ("linear", "stack.shares")):
        if name in stored:
            own, others = read(name).tolist()
            weights = {each: others * weight for each, weight in weights.items()} | {member: own}
    return weights


def earlier_names(name: str) -> Iterator[str]:
    """The names under which a tensor of today's model may be stored."""
    yield name
    for start, earlier in _MOVED.items():
        if name.startswith(start):
            yield from (each + name.removeprefix(start) for each in earlier)


def upgraded_scores(scores: Values) -> Values:
    """Takes the intervals out of scores from before version 0.3, since they were too narrow."""

    def without(values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {
            key: dict.fromkeys(each) if key in ("interval", "difference") else without(each)
            for key, each in values.items()
        }

    return scores if "members" in scores else without(scores) | {"outdated": True}
