"""Where training starts: from a named model, or from an earlier stage of the same recipe."""

import dataclasses
from collections.abc import Callable, Iterable

import jax

from reasonjax.loop.method import Method
from reasonjax.loop.run import Run, open_run
from reasonjax.loop.settings import RunSettings
from reasonjax.loop.steps import Trained, train
from reasonjax.model import Model, add_lora, with_heads
from reasonjax.tasks.task import Task
from reasonjax.text.markers import ANY_MARKER
from reasonjax.words import with_markers


def starting_model(
    settings: RunSettings,
    texts: Task | Iterable[str],
    name: str | None = None,
    *,
    keep_heads: bool = False,
) -> Model:
    """`name`, or else --model, ready to train. A fresh model learns its words from `texts`."""
    acts = isinstance(texts, Task) and texts.episode
    if isinstance(texts, Task):
        written = (f"{one.question}\n{one.solution or one.answer or ''}" for one in texts.train)
        texts = (ANY_MARKER.sub("\n", text) for text in written)
    model = settings.load_model(name or settings.model, texts)
    if not keep_heads:
        model = with_heads(model, {}, "policy")
    if settings.lora_rank:
        key = jax.random.key(settings.seed)
        model = add_lora(model, settings.lora_rank, settings.lora_alpha or 0, key)
    return with_markers(model) if acts else model


def stage(
    run: Run,
    name: str,
    settings: RunSettings,
    task: Task | None,
    model: Model,
    build: Callable[[Run], Method],
) -> Trained:
    """Train a model that `run` needs, as a run of its own in stages/NAME, which resumes too."""
    run.claim()
    settings = dataclasses.replace(settings, out=str(run.folder / "stages" / name))
    with open_run(f"{run.recipe}/{name}", settings, task) as inner:
        return train(inner, model, task, build(inner))
