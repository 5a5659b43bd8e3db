"""Times sampling beside transformers' `generate`, and beam search beside itself without its caches.

Run it on an idle machine:  uv run --group parity python benchmarks/search.py gsm8k/train.jsonl
"""

import argparse
import dataclasses
import time
from collections.abc import Callable

from reasonjax import cpu

cpu.reuse_freed_memory()  # for both sides

import jax  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

from reasonjax.evaluation.prompting import FEW_SHOT_STOP, few_shot  # noqa: E402
from reasonjax.model import Model, load_model, with_heads  # noqa: E402
from reasonjax.sampler import Sampling, generate  # noqa: E402
from reasonjax.search import Searcher, Verifier, search  # noqa: E402
from reasonjax.tasks.load import load_task  # noqa: E402
from reasonjax.tasks.settings import DataSettings  # noqa: E402
from reasonjax.tasks.task import Task  # noqa: E402
from reasonjax.verifiers.load import load_scorer  # noqa: E402

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPERATURE, TOKENS, ANSWERS, BEAM = 0.7, 128, 64, 16


def timed[T](
    action: Callable[[], T], warm_up: Callable[[], object] | None = None
) -> tuple[float, T]:
    (warm_up or action)()
    started = time.perf_counter()
    result = action()
    return time.perf_counter() - started, result


def sampling(model: Model, task: Task) -> None:
    """Both sides draw from the whole vocabulary, and stop at the end token."""
    prompts = [model.tokenizer.prompt(one.prompt) for one in task.train[:2]]
    settings, key = Sampling(TOKENS, TEMPERATURE), jax.random.key(0)
    ours, groups = timed(
        lambda: [generate(model, [one], settings, samples=ANSWERS, key=key) for one in prompts]
    )
    tokens = sum(len(one.tokens) for [group] in groups for one in group)
    print(f"reasonjax: {ours / len(prompts):.2f} s a prompt, {tokens:,} tokens")
    for dtype in torch.float32, torch.bfloat16:
        peer = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)

        def draw(
            prompt: list[int], limit: int = TOKENS, peer: transformers.PreTrainedModel = peer
        ) -> int:
            ids = torch.tensor([prompt])
            options = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "top_p": 1.0}
            options |= {"max_new_tokens": limit, "num_return_sequences": ANSWERS}
            drawn = peer.generate(ids, attention_mask=torch.ones_like(ids), **options)
            return int((drawn[:, len(prompt) :] != peer.generation_config.pad_token_id).sum())

        theirs, counts = timed(lambda: list(map(draw, prompts)), lambda: draw(prompts[0], 4))
        print(
            f"transformers, {dtype}: {theirs / len(prompts):.2f} s a prompt, "
            f"{sum(counts):,} tokens, {theirs / ours:.1f} times as long"
        )


def beam_search(model: Model, task: Task, shots: list[int]) -> None:
    """The PRM is the same model under a random head, which costs what a trained one does."""
    head = np.random.default_rng(0).normal(0, 0.01, (3, model.params.spec.width))
    prm = with_heads(model, {"score": head}, "prm")
    verifier = Verifier(load_scorer(prm, reduction="last"), prm, "last")
    for count in shots:
        name, problems = f"{count}-shot", list(task.train[:2])
        if count:
            problems = [few_shot(one, task.train[-count:]) for one in problems]
        settings = Sampling(TOKENS, TEMPERATURE, stop=(FEW_SHOT_STOP,))
        seconds = []
        for cached in True, False:
            searcher = dataclasses.replace(
                Searcher(model, task, settings, jax.random.key(0), verifier), cached=cached
            )
            taken, found = timed(lambda s=searcher, p=problems: search(s, p, "beam", BEAM))
            seconds.append(taken)
            tokens = sum(one.cost.tokens for one in found)
            print(f"beam, {name}, cached={cached}: {taken:.2f} s, {tokens:,} tokens")
        print(f"  recomputing takes {seconds[1] / seconds[0]:.1f} times as long", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", help="GSM8K's train.jsonl")
    parser.add_argument("--beam-shots", type=int, nargs="+", default=[0, 4])
    parser.add_argument("--beam-only", action="store_true", help="skip transformers' generate")
    flags = parser.parse_args()
    task, model = load_task(DataSettings(data=flags.gsm8k), hold_out=0), load_model(MODEL)
    if not flags.beam_only:
        sampling(model, task)
    beam_search(model, task, flags.beam_shots)


if __name__ == "__main__":
    main()
