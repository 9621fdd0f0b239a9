"""Failures that the command line reports as one message, without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class BrainscaleError(Exception):
    """A failure with a known cause, which running again unchanged would repeat."""

    exit_code = 1


class UserError(BrainscaleError):
    """A mistake in the user's input. The message names the file, the key or row, and the remedy.

    The command prints it and exits with 2.

    Examples
    --------
    >>> str(brainscale.UserError("options.columns: there is no column age. Correct the name."))
    'options.columns: there is no column age. Correct the name.'
    """

    exit_code = 2


class DamagedError(BrainscaleError):
    """Something we wrote is missing, short or fails its checksum."""


class StorageError(BrainscaleError):
    """A location cannot be read or written."""


class InputError(UserError, ValueError):
    """Values that a model cannot take. scikit-learn expects a ValueError for those."""


@contextmanager
def errors_in(place: str) -> Iterator[None]:
    """Starts a UserError's message with the file or the key that it belongs to."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from error
