"""`brainscale fetch`: public data sets, laid out for the shipped specs. Importing this package is cheap."""

NAMES = ("abide", "eeg-arithmetic", "eeg-motor", "haxby")


def fetch_hint(root: str) -> str:
    """A sentence for the message about a missing folder, if it has the name of a public data set."""
    name = root.rstrip("/").rsplit("/", 1)[-1]
    return f" To download this data set, run `brainscale fetch {name}`." if name in NAMES else ""
