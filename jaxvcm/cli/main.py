"""The entry point: it dispatches a command and maps exceptions to exit statuses."""

import os
import sys
from collections.abc import Sequence

from jaxvcm.cli.arguments import build_parser
from jaxvcm.cli.messages import format_error, print_warnings
from jaxvcm.cli.process import configure_process
from jaxvcm.errors import DataError, FormulaError

EXIT_ERROR = 2
EXIT_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Given `arguments`, it changes no process-wide setting."""
    options = build_parser().parse_args(arguments)
    owns_process = arguments is None
    try:
        if owns_process:
            configure_process(getattr(options, "devices", None))
        from jaxvcm.cli.commands import COMMANDS  # imports JAX

        with print_warnings():
            COMMANDS[options.command](options)
    except BrokenPipeError:  # as under `| head`; the redirection prevents a second error at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (DataError, FormulaError, OSError, MemoryError) as error:
        print(f"jaxvcm: error: {format_error(error)}", file=sys.stderr)
        return EXIT_ERROR
    except KeyboardInterrupt:
        print("jaxvcm: interrupted.", file=sys.stderr, flush=True)
        if owns_process:
            os._exit(EXIT_INTERRUPTED)  # a normal exit would wait for compilations in other threads
        return EXIT_INTERRUPTED
    return 0
