"""The `reasonjax` command. Each subcommand is a module here, imported only when it runs."""

import importlib
import logging
import os
import sys

from reasonjax import cpu
from reasonjax.errors import UserError, unknown

COMMANDS = {
    "train": "run a recipe; with no arguments, a three-minute tour",
    "generate": "answer a prompt, or chat",
    "eval": "measure accuracy, with intervals",
    "scale": "plot accuracy against test-time or training compute",
    "grade": "check a file of responses against its answers",
    "score": "show a verifier's score for each step of a file's solutions",
    "label": "rate the steps of a file's solutions yourself",
    "dialogues": "write generated dialogues with action calls",
    "export": "write a run's model as a Hugging Face folder",
    "report": "write one page that compares runs",
    "plan": "estimate memory and step time of each layout on a TPU slice",
    "bench": "time kernels, layouts or features on the devices present",
    "doctor": "list devices and versions, and check the kernels",
}
_SMALLER = """Lower --rows-per-device, --row-length or --max-tokens, or set --remat on or
--lora-rank; `reasonjax plan` says what fits. Any checkpoint is whole."""


def main(arguments: list[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help"):
        print("usage: reasonjax COMMAND [--help] ...\n")
        print("\n".join(f"  {name:11}{purpose}" for name, purpose in COMMANDS.items()))
        return
    cpu.reuse_freed_memory()
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # Orbax logs a traceback from each thread for a failure that it then raises anyway.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    try:
        if command not in COMMANDS:
            raise unknown("command", command, COMMANDS)
        importlib.import_module(f"reasonjax.cli.{command}").main(rest)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except (MemoryError, RuntimeError) as error:  # JAX's errors are of the second kind
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        print(
            f"error: Out of memory. {str(error).partition(chr(10))[0][:200]}\n{_SMALLER}",
            file=sys.stderr,
        )
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
