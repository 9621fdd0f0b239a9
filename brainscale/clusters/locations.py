"""The places that a job reads and writes, and whether all nodes can reach them."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from brainscale import storage
from brainscale.config.profile import KubeRayProfile, Profile, RayProfile, SlurmProfile
from brainscale.errors import UserError

Values = dict[str, Any]

_NODE_LOCAL = ("/tmp", "/var/tmp", "/dev/shm", "/run")


def sources(job: Values) -> list[Values | str]:
    """Each is a spec, or the URL of a store."""
    return [holder[place] for _, holder, place in _source_slots(job)]


def _source_slots(job: Values) -> Iterator[tuple[str, Any, Any]]:
    for key, holder, name in (("data", job, "data"), ("pretrain.extra_data", _pretrain(job), "extra_data")):
        if isinstance(holder.get(name), list):
            yield from ((f"{key}.{number}", holder[name], number) for number in range(len(holder[name])))
        elif holder.get(name):
            yield key, holder, name


def _pretrain(job: Values) -> Values:
    return job.get("pretrain") or {}


def _slots(job: Values) -> Iterator[tuple[str, Any, Any]]:
    """The key of each location that is relative to the working directory, and where the job holds it."""
    yield "output", job, "output"
    for key, holder, place in _source_slots(job):
        source = holder[place]
        if isinstance(source, str):
            yield key, holder, place
        else:
            yield f"{key}.store", source, "store"
            yield f"{key}.source.root", source["source"], "root"
    if _pretrain(job).get("init"):
        yield "pretrain.init", job["pretrain"], "init"
    for name, head in job["finetune"].items():
        if head.get("init", "pretrained") not in ("pretrained", "scratch"):
            yield f"finetune.{name}.init", head, "init"


def make_absolute(job: Values) -> None:
    for _, holder, place in _slots(job):
        holder[place] = storage.absolute(holder[place].removeprefix("file://"))


def _plugin_slots(job: Values) -> Iterator[tuple[str, Values, str]]:
    """Those that name a class of the user's as FILE.py:Class."""
    slots = [("model.encoder", job.get("model", {}), "encoder")]
    slots += [("pretrain.objective", _pretrain(job), "objective")]
    slots += [(f"finetune.{name}.task", head, "task") for name, head in job["finetune"].items()]
    return ((key, holder, place) for key, holder, place in slots if ".py:" in (holder.get(place) or ""))


def make_plugins_absolute(job: Values) -> None:
    for _, holder, place in _plugin_slots(job):
        holder[place] = os.path.abspath(holder[place])


def folders(job: Values) -> dict[str, str]:
    """By dotted key."""
    return {key: holder[place] for key, holder, place in _slots(job)}


def _files_elsewhere(job: Values) -> Iterator[tuple[str, str]]:
    """The user's own classes, and a spec's masks, atlases and tables that do not lie under its root."""
    for key, holder, place in _plugin_slots(job):
        yield key, os.path.abspath(holder[place].rpartition(":")[0])
    for spec in (source for source in sources(job) if isinstance(source, dict)):
        root = spec["source"]["root"]
        for section in ("source", "units"):
            for key, value in spec[section].items():
                for each in value if isinstance(value, list) else [value]:
                    if key == "root" or not isinstance(each, str):
                        continue
                    if each.startswith(("/", "file://")):
                        yield f"data.{section}.{key}", each.removeprefix("file://")
                    elif is_path(root) and is_path(each):
                        path = os.path.normpath(os.path.join(root, each))
                        if not _inside(path, [root]):  # by way of .. or of a link
                            yield f"data.{section}.{key}", path


def mount_points(job: Values) -> set[str]:
    """What a container must see. A file brings its folder, because an atlas's labels lie next to it."""
    paths = set(filter(is_path, folders(job).values()))
    for _, pattern in _files_elsewhere(job):
        literal = re.split(r"[*?\[{]", pattern)[0]
        # A link is of no use without its target.
        for path in (literal, os.path.realpath(literal) + "/" * literal.endswith("/")):
            folder = os.path.dirname(path)
            paths.add(path if folder == "/" else folder)
    return paths - {"/"}


def is_path(location: str) -> bool:
    return "://" not in location


def _inside(path: str, parents: list[str]) -> bool:
    return any(Path(os.path.realpath(path)).is_relative_to(os.path.realpath(each)) for each in parents)


def _shared(profile: Profile) -> list[str]:
    if isinstance(profile, KubeRayProfile):
        return list(profile.volumes.values())
    assert isinstance(profile, RayProfile | SlurmProfile)
    return profile.shared


def is_reachable(location: str, profile: Profile) -> bool:
    """Slurm's nodes are taken to share all but their temporary folders, and others to share nothing."""
    if not is_path(location):
        return not location.startswith("memory://")
    if _inside(location, _shared(profile)):
        return True
    return isinstance(profile, SlurmProfile) and not _inside(
        location, [*_NODE_LOCAL, *filter(None, [profile.scratch])]
    )


def check_path(key: str, location: str, profile: Profile) -> None:
    if is_reachable(location, profile):
        return
    listing = "volumes" if isinstance(profile, KubeRayProfile) else "shared"
    raise UserError(
        f"{key}: {location} is on this machine alone, and data does not travel with a job. Use an s3:// URL "
        f"or a folder that all nodes mount, and list that folder under {listing} in the profile."
    )


def check_reach(job: Values, profile: Profile) -> None:
    """Judges by the profile, and contacts nothing."""
    for key, location in (*folders(job).items(), *_files_elsewhere(job)):
        check_path(key, location, profile)


def unmounted(job: Values, profile: Profile) -> list[str]:
    """The keys whose shared folder the nodes have, but this machine has not."""
    absent = [folder for folder in _shared(profile) if not os.path.isdir(folder)]
    places = (*folders(job).items(), *_files_elsewhere(job))
    return [key for key, location in places if is_path(location) and _inside(location, absent)]
