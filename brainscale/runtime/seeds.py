"""Seeds that follow from other seeds, the same in every process."""

from brainscale.runtime import storage


def derived_seed(*keys: int | str) -> int:
    return int(storage.digest(keys)[:15], 16)
