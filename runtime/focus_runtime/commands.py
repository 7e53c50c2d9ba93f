"""What `focus-run` and `focus-export` share: parsers, progress on stderr, errors without traces."""

import argparse
import errno
import logging
import re
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
from PIL import Image

from focus_runtime.backends import BACKENDS
from focus_runtime.errors import FocusError
from focus_runtime.masking import STRATEGIES

Command = Callable[[argparse.Namespace], int | None]
INTERRUPTED = 130
MAX_BATCH = 1024
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
MASKING = ("strategy", "ratio", "invert", "logit_shift")
PACKAGES = ("focus_runtime", "focus_calibration", "focus_export")


def add_group(commands: Any, name: str, summary: str, example: str) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        name,
        help=summary,
        description=summary,
        epilog=f"example:\n  {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    return parser


def add_command(
    commands: Any, name: str, run: Command, summary: str, example: str
) -> argparse.ArgumentParser:
    parser = add_group(commands, name, summary, example)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.set_defaults(run=run, parser=parser)
    return parser


def add_backend(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend", choices=BACKENDS, default="auto", help="default: the fastest that is present"
    )


def add_selection(parser: Any) -> None:
    add = parser.add_argument
    add("--strategy", choices=STRATEGIES, help="how tokens are chosen (default: the recipe's)")
    add("--ratio", type=float, help="the share of tokens to hide, 0 to 1 (default: the recipe's)")


def add_masking(parser: Any) -> None:
    """The options of one call, which `masking_options` reads."""
    add_selection(parser)
    add = parser.add_argument
    about = "hide the selected tokens, and keep the others"
    add("--invert", action="store_true", default=None, help=about)
    add("--logit-shift", type=float, metavar="X", help="add this to hidden tokens' logits instead")


def masking_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return given(arguments, MASKING)


def given(arguments: argparse.Namespace, names: Sequence[str]) -> dict[str, Any]:
    """Those of the options that the user gave. The others are None, or not this command's."""
    return {name: x for name in names if (x := getattr(arguments, name, None)) is not None}


def add_pace(add: Callable[..., object]) -> None:
    """How a decoder fills its answer."""
    add("--steps", type=positive, metavar="N", help="default: 64, or half the length if more")
    add("--block", type=positive, metavar="N", help="filled in turn (default: 128)")
    about = "faster: compute the prompt at every Nth step, and cache it in between"
    add("--refresh", type=positive, metavar="N", help=about)
    about = "faster: also commit every token that is likelier than this, such as 0.9"
    add("--threshold", type=float, metavar="P", help=about)


def add_bundle(parser: argparse.ArgumentParser, about: str) -> None:
    parser.add_argument("--bundle", type=Path, metavar="FILE", help=about)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a whole number from 1, not {text!r}")
    return int(text)


def batch_size(text: str) -> int:
    if (size := positive(text)) > MAX_BATCH:
        raise argparse.ArgumentTypeError(f"give at most {MAX_BATCH}, not {text}")
    return size


def whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"give a whole number from 0, not {text!r}")
    return int(text)


def layer_range(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)(?:-(\d+))?", text.strip())):
        raise argparse.ArgumentTypeError(f"give layers as FIRST-LAST, such as 6-10, not {text!r}")
    return int(match[1]), int(match[2] or match[1])


def report(arguments: argparse.Namespace, data: object, text: str) -> None:
    print(msgspec.json.encode(data).decode() if arguments.json else text)


def _parse(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    """argparse leaves an optional image over if an option comes before it."""
    arguments, left_over = parser.parse_known_args(argv)
    if left_over and arguments.parser.prog != f"{parser.prog} {argv[0]}":  # a command in a group
        arguments.parser.error(f"unrecognized arguments: {' '.join(left_over)}")
    if left_over:
        arguments = arguments.parser.parse_intermixed_args(argv[1:])
    del arguments.parser
    return arguments


def run(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> int:
    arguments = _parse(parser, sys.argv[1:] if argv is None else argv)
    handler = logging.StreamHandler()
    loggers = [logging.getLogger(package) for package in PACKAGES]
    for logger in loggers:
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # of sizes that are allowed
    # A plain kill then unwinds as Ctrl-C does, which removes what is half written.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return arguments.run(arguments) or 0
    except (FocusError, OSError) as error:
        is_full = isinstance(error, OSError) and error.errno in NO_ROOM
        remedy = ". Free some space, and run the command again." if is_full else ""
        print(f"{parser.prog}: {error}{remedy}", file=sys.stderr)
        return 1
    except MemoryError:
        print(f"{parser.prog}: memory ran out. Free some, or use smaller inputs.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, previous)
        for logger in loggers:
            logger.removeHandler(handler)
