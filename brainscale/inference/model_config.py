"""A model folder's config.json, which is written last and can be read without torch."""

from typing import Any

from brainscale import storage

FORMAT, FORMAT_VERSION = "brainscale-model", 1


def read_config(url: str) -> dict[str, Any] | None:
    """None where there is no complete model."""
    try:
        return storage.read_versioned(storage.join(url, "config.json"), FORMAT, FORMAT_VERSION)
    except FileNotFoundError:
        return None
