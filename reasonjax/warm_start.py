"""A fresh model solves nothing, and so cannot learn from its attempts. First it imitates."""

import dataclasses
from collections.abc import Sequence

from reasonjax.config import narrowed
from reasonjax.data.problem import Problem
from reasonjax.loop import Run, WarmStartSettings, stage, starting_model
from reasonjax.methods.sft import SftSettings, sft
from reasonjax.model import is_from_scratch
from reasonjax.tasks.task import Task


def warm_start(
    run: Run, settings: WarmStartSettings, task: Task, shown: Sequence[Problem] = ()
) -> str:
    """The model to go on from: --model itself if it has weights, or else a stage of SFT.

    The stage imitates `shown`, if the recipe chooses its own demonstrations, or else the task's.
    """
    if not is_from_scratch(settings.model):
        return settings.model
    return imitation_stage(run, settings, task, shown)


def imitation_stage(
    run: Run,
    settings: WarmStartSettings,
    task: Task,
    shown: Sequence[Problem] = (),
    words: Sequence[str] = (),
) -> str:
    """Its folder. A fresh tokenizer also learns `words`, which a later stage needs."""
    fresh = is_from_scratch(settings.model)
    imitation = narrowed(
        settings,
        SftSettings,
        steps=settings.sft_steps,
        until_accuracy=settings.sft_accuracy,
        learning_rate=settings.sft_learning_rate or (1.5e-3 if fresh else 1e-5),
        batch_size=settings.sft_batch_size,
        problems=None if shown else settings.sft_problems,
        warmup_steps=30,
        schedule="constant",
        lora_rank=0 if fresh else settings.lora_rank,
        eval_samples=1,
        checkpoint_every=500,
    )
    extra = [Problem(text) for text in words] * (len(task.train) // 10)
    model = starting_model(
        imitation, dataclasses.replace(task, train=[*task.train, *shown, *extra])
    )
    method = sft(model, dataclasses.replace(task, train=shown or task.train), imitation)
    return stage(run, "sft", imitation, task, model, lambda _: method).folder
