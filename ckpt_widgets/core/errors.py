"""The errors that we raise and the warnings that we give on purpose."""

from importlib import import_module
from types import ModuleType


class CheckpointError(Exception):
    """Base of every error raised on purpose. Its message names the file, the cause and the way out."""


class UnknownKeyError(CheckpointError, KeyError):
    """A key that the checkpoint lacks. A `KeyError` too, as `Mapping` requires."""

    def __str__(self) -> str:
        return str(self.args[0])


class CheckpointWarning(UserWarning):
    """Something that goes through but may not be what the user meant."""


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise CheckpointError(
            f"{purpose} needs the {module} package, which did not import ({error}). "
            f"Install the {extra} extra: pip install 'ckpt-widgets[{extra}]'"
        ) from error
