"""Turns the runners' results into figures and a Markdown table. Standard library only."""

import statistics
from typing import Any

type Table = dict[str, Any]


def operations(job: Table, step: int, lengths: list[int]) -> int:
    """The matrix-product operations that a step needs, with each prompt computed once.

    A forward pass costs 2 x weights for each token, 4 x width x layers for each pair of a token
    and one that it attends to, and 2 x width x vocabulary for each predicted token. The backward
    pass costs twice that, less the gradients of frozen weights. GRPO adds two forward passes:
    the rollout and the reference. LoRA's own products, a few per cent, are left out.
    """
    config, batch = job["architecture"], job["prompts_per_step"]
    width, layers = config["hidden_size"], config["num_hidden_layers"]
    shared = width * config["num_key_value_heads"] // config["num_attention_heads"]
    weights = layers * width * (2 * width + 2 * shared + 3 * config["intermediate_size"])

    tokens = pairs = predicted = 0
    for index, example in enumerate(job["examples"][step * batch : (step + 1) * batch]):
        prompt, group = len(example["prompt_ids"]), job["group_size"]
        if job["method"] == "sft":
            answers = [len(example["answer_ids"])]
        else:
            answers = lengths[index * group : (index + 1) * group]
        tokens += prompt + sum(answers)
        pairs += prompt * (prompt + 1) // 2 + sum(n * prompt + n * (n + 1) // 2 for n in answers)
        predicted += sum(answers)

    linear = 2 * weights * tokens + 2 * width * config["vocab_size"] * predicted
    attention = 4 * width * layers * pairs
    forward_passes = 3 if job["method"] == "grpo" else 1
    backward = (1 if job["lora_rank"] else 2) * linear + 2 * attention
    return forward_passes * (linear + attention) + backward


def summarise(job: Table, result: Table, rate: float) -> Table:
    """Means over the steps after the first, so any compilation counts. `rate` is in FLOP/s."""
    steps = result["steps"]
    later = range(1, len(steps))
    seconds = [steps[index]["end"] - steps[index - 1]["end"] for index in later]
    floors = [operations(job, index, steps[index].get("lengths", [])) / rate for index in later]
    lengths = [length for step in steps[1:] for length in step.get("lengths", [])]
    part_seconds = {
        part: statistics.mean(step["parts"][part] for step in steps[1:])
        for part in steps[-1].get("parts", {})
    }
    return {
        "total_seconds": sum(seconds),
        "sampled_token_count": sum(lengths),
        "step_seconds": statistics.mean(seconds),
        "each_step_seconds": seconds,
        "part_seconds": part_seconds,
        "floor_seconds": statistics.mean(floors),
        "times_floor": sum(seconds) / sum(floors),
        "first_step_seconds": steps[0]["end"] - result["start"],
        "first_loss": steps[0]["loss"],
        "lengths": lengths,
    }


def markdown(workloads: dict[str, dict[str, Table]]) -> str:
    """A row for each workload and trainer. A ratio is that row's figure over reasonjax's."""
    header = [
        *("Workload", "Trainer", "Step, s", "Ratio", "Rollout", "Ratio", "Reference", "Update"),
        *("Total, s", "Sampled tokens", "Step ratio per token", "Rollout ratio per token"),
        *("To first step, s", "Warm, s", "Peak GiB", "Ratio", "Step / floor"),
        *("Mean / longest answer", "First SFT loss", "Setting"),
    ]
    rows = [header, ["---"] * len(header)]
    for workload, trainers in workloads.items():
        for trainer, figures in trainers.items():
            if "error" in figures:
                cells = ["failed", *[""] * (len(header) - 4), figures["error"]]
            else:
                cells = _cells(figures, ours=trainers.get("reasonjax", {}))
            rows.append([workload, trainer, *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _cells(figures: Table, ours: Table) -> list[str]:
    def format_ratio(value: float | None, our_value: float | None, scale: float = 1.0) -> str:
        return f"{scale * value / our_value:.2f}x" if value and our_value and scale else ""

    def rounded(value: float | None) -> str:
        return "" if value is None else f"{value:.3g}"

    lengths, parts = figures["lengths"], figures["part_seconds"]
    step_seconds = figures["step_seconds"], ours.get("step_seconds")
    rollout_seconds = parts.get("rollout"), ours.get("part_seconds", {}).get("rollout")
    token_count = figures["sampled_token_count"]
    token_scale = ours.get("sampled_token_count", 0) / token_count if token_count else 0.0
    return [
        rounded(figures["step_seconds"]),
        format_ratio(*step_seconds),
        rounded(parts.get("rollout")),
        format_ratio(*rollout_seconds),
        rounded(parts.get("reference")),
        rounded(parts.get("update")),
        f"{figures['total_seconds']:.1f}",
        str(token_count or ""),
        format_ratio(*step_seconds, token_scale),
        format_ratio(*rollout_seconds, token_scale),
        rounded(figures["first_step_seconds"]),
        rounded(figures.get("warm_first_step_seconds")),
        rounded(figures["peak_gib"]),
        format_ratio(figures["peak_gib"], ours.get("peak_gib")),
        f"{figures['times_floor']:.1f}x",
        f"{statistics.mean(lengths):.0f} / {max(lengths)}" if lengths else "",
        "" if lengths else f"{figures['first_loss']:.4f}",  # the same in all, if the work is
        figures["setting"],
    ]
