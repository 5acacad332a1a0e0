"""The `ckpt-widgets` command."""

import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from ckpt_widgets.cli.arguments import build_parser
from ckpt_widgets.cli.terminal import FAILED, name_flags, printable
from ckpt_widgets.core.errors import CheckpointError

_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    # Imported only now, so that --help does not wait for pandas.
    command = getattr(import_module(f"{__name__}.{options.module}"), options.command)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _complain(f"warning: {message}")
            outcome = command(options)
        outcome.show(options)
        return int(outcome.status)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except (CheckpointError, OSError) as error:
        _complain(f"error: {error}")
        return FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED


def _complain(message: str) -> None:
    print("\n".join(map(printable, name_flags(message).split("\n"))), file=sys.stderr)
