"""Finding the class that a job names: one of ours, or a user's by its import path."""

import hashlib
import importlib.util
import pkgutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from brainscale.config.loading import Section, validate
from brainscale.errors import UserError


class Options(Section):
    """The settings of an encoder, objective or task. A subclass declares them as pydantic fields.

    Examples
    --------
    >>> class Options(brainscale.Options):
    ...     hidden: float = 0.25
    >>> Options(hidden="0.5").hidden
    0.5
    """


class Configurable:
    Options: ClassVar[type[Section]] = Options

    @classmethod
    def read_options(cls, values: dict[str, Any], key: str = "options") -> Any:
        """Gives `values` as the class's `Options`. An error names them by `key`, their place in the job."""
        return validate(cls.Options, values, key)


C = TypeVar("C")


def _from_file(file: str, name: str) -> Any:
    path = Path(file).resolve()
    module_name = f"brainscale_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if module_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(module_name, path)
        assert spec is not None and spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        sys.modules[module_name] = module  # dataclasses and pydantic look their module up
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[module_name]
            raise
    return getattr(sys.modules[module_name], name)


def _from_module(name: str) -> Any:
    """The working directory counts too, which Python leaves out for an installed command."""
    path = sys.path
    sys.path = [*path, str(Path.cwd())]
    try:
        return pkgutil.resolve_name(name)
    finally:
        sys.path = path


def find_class(name: str, built_in: Mapping[str, str], base: type[C], key: str) -> type[C]:
    """`name` is a key of `built_in`, `package.module:Class`, `package.module.Class` or `FILE.py:Class`."""
    if name in built_in:
        return pkgutil.resolve_name(built_in[name])
    if "." not in name and ":" not in name:
        raise UserError(
            f"{key}: there is no {name}. Use {', '.join(built_in)}, or name your own class as "
            "package.module:Class or FILE.py:Class."
        )
    file, _, attribute = name.rpartition(":")
    try:
        found = _from_file(file, attribute) if file.endswith(".py") else _from_module(name)
    except (ImportError, AttributeError, OSError, SyntaxError, ValueError) as error:
        raise UserError(
            f"{key}: {name} cannot be imported: {error}. On every node, install its package or put it on "
            "PYTHONPATH, or name its file as FILE.py:Class."
        ) from error
    if not (isinstance(found, type) and issubclass(found, base)):
        package = "brainscale" if issubclass(base, Configurable) else "torch.nn"
        raise UserError(f"{key}: {name} is not a subclass of {package}.{base.__name__}.")
    return found
