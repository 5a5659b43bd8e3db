"""`reasonjax plan --model M --tpu TYPE`."""

import json
from dataclasses import dataclass
from typing import Any

from reasonjax.bench.hardware import parse_pod
from reasonjax.bench.workload import Workload
from reasonjax.config import parse_flags, require_at_least, take_config


@dataclass(frozen=True, kw_only=True)
class PlanFlags(Workload):
    """Estimate each layout's memory and step time. This needs no TPU and no weights.

    --config NAME takes the model and the step from a training config.
    """

    model: str
    """A card in models/, a Hugging Face id or folder, or a run folder."""
    tpu: str
    """A slice type: v4-N, v5p-N or tpu7x-N (N counts cores), v5e-N or v6e-N (N counts chips)."""
    slices: int = 1
    """Slices of that type, joined by data parallelism."""
    top: int = 10
    """Layouts in the table. The JSON has them all."""
    json: bool = False
    """Print a ranked list of JSON objects."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, top=1)


def _flags_of(table: dict[str, Any]) -> list[str]:
    """A pipeline is planned by its largest stage, which holds the policy and its verifier."""
    from reasonjax.recipes import DEFAULT_RECIPE, load_recipe

    settings = load_recipe(table.get("recipe", DEFAULT_RECIPE)).settings(table)
    model = settings.model
    if hasattr(settings, "stages"):
        settings = settings.stages().get("self-play", settings)
    found = {name: value for name, value in vars(settings).items() if name in vars(Workload())}
    found |= {"model": model, "verifier": None}
    flags = [
        f"--{name.replace('_', '-')}={value}" for name, value in found.items() if value is not None
    ]
    if "group_size" not in found:
        flags += ["--no-rollout", f"--prompts-per-step={getattr(settings, 'batch_size', 256)}"]
    return flags + ["--verifier"] * hasattr(settings, "verifier_steps")


def main(arguments: list[str]) -> None:
    config, arguments = take_config(arguments)
    given = _flags_of(config) if config else []
    flags = parse_flags(PlanFlags, [*given, *arguments], "reasonjax plan")
    pod = parse_pod(flags.tpu, flags.slices)
    from reasonjax.bench.display import show_plan
    from reasonjax.bench.plan import plan
    from reasonjax.model import read_spec

    estimates = plan(read_spec(flags.model), pod, flags)
    if flags.json:
        print(json.dumps([estimate.record() for estimate in estimates]))
    else:
        show_plan(flags.model, pod, estimates, flags.top)
