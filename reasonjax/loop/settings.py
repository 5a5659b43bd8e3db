"""The settings that every recipe has."""

import dataclasses
import heapq
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Self

from reasonjax.config import require_at_least, require_seed
from reasonjax.data.problem import Problem
from reasonjax.errors import UserError
from reasonjax.model import Model, is_from_scratch, load_model
from reasonjax.sampler import Sampling
from reasonjax.step_shapes import StepLimits
from reasonjax.tasks.settings import DataSettings
from reasonjax.tasks.task import Task
from reasonjax.update import Optimiser

MAX_BATCH = 2**18  # sequences
_MEASURED_PROMPT_COUNT = 256  # tokenizing every prompt of a large data set would take minutes
_BATCH_SIZES = ("batch_size", "sft_batch_size", "prompts_per_step", "group_size", "rows_per_device")


@dataclass(frozen=True, kw_only=True)
class RunSettings(DataSettings):
    model: str = "tiny"
    """A card in models/, a Hugging Face id or folder, or a run folder."""
    out: str | None = None
    """The run's folder, or a gs:// path. By default, one in runs/ named after the settings."""
    steps: int = 200
    """Updates to make."""
    seed: int = 0
    """Decides fresh weights, the order of the problems and every sample."""
    eval_size: int = 200
    """Held-out problems to evaluate before and after training; 0 skips evaluation."""
    eval_samples: int = 1
    """Above 1, also report a vote among so many samples: what more inference would have bought."""
    seen: Literal["drop", "keep"] = "drop"
    """Whether to evaluate problems that --model, if it is a run, has already trained on."""
    max_tokens: int | None = None
    """The limit on a generated response. By default, the task's."""
    stop: tuple[str, ...] = ()
    """Text that ends a response."""

    learning_rate: float | None = None
    """By default, the recipe's choice for this kind of model."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls to zero after the warm-up."""
    warmup_steps: int = 0
    """Steps over which the learning rate rises."""
    weight_decay: float = 0.0
    """AdamW's decay, on matrices only."""
    max_gradient_norm: float = 1.0
    """Larger gradients are scaled down; 0 never scales."""
    lora_rank: int = 0
    """Train adapters of this rank on every matrix of every layer; 0 trains the weights."""
    lora_alpha: float | None = None
    """Adapters are scaled by alpha / rank. By default, twice the rank."""

    layout: str = "auto"
    """A name in configs/layouts.toml, or sizes such as fsdp=4,tensor=2."""
    rollout_layout: str | None = None
    """The layout for sampling. By default, one that gathers no weights, if there is room."""
    row_length: int | None = None
    """The most tokens in a packed row, unless one example is longer. By default 2,048, or more
    if examples are long, so that a long prompt can still be shared."""
    rows_per_device: int = 1
    """Rows in a micro-batch. With --row-length, it sets the memory that a step needs."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of matrix products: bfloat16 where that is faster. Weights are always float32."""
    remat: Literal["auto", "on", "off"] = "auto"
    """Recompute layers in the backward pass to save memory: on for accelerators."""
    kernels: Literal["auto", "pallas", "xla", "reference"] = "auto"
    """Pallas on a TPU, and XLA elsewhere."""

    checkpoint_every: int = 50
    """Steps between checkpoints; 0 saves only when the run ends or is stopped."""
    keep_checkpoints: bool = False
    """Keep them all, for `reasonjax scale checkpoints`, and not only the latest."""
    logged_samples: int = 32
    """The most samples that each step adds to samples.jsonl."""
    tracker: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Also send metrics there."""

    def __post_init__(self) -> None:
        require_at_least(
            self, steps=1, eval_samples=1, max_tokens=1, row_length=1, rows_per_device=1
        )
        require_at_least(self, eval_size=0, checkpoint_every=0, logged_samples=0)
        require_at_least(self, learning_rate=0, warmup_steps=0, weight_decay=0)
        require_at_least(self, max_gradient_norm=0, lora_rank=0, lora_alpha=0)
        require_seed(self.seed)
        sizes = {name: getattr(self, name, 1) for name in _BATCH_SIZES}
        sizes["prompts_per_step"] *= sizes.pop("group_size")
        for name in (name for name, size in sizes.items() if size > MAX_BATCH):
            raise UserError(
                f"--{name.replace('_', '-')} makes a batch of {sizes[name]:,}; the limit is "
                f"{MAX_BATCH:,}, since every host holds a whole batch. Lower it."
            )

    def resolved(self, task: Task | None, learning_rate: float) -> Self:
        """Fill what was left to the task and the recipe. Adapters need ten times the rate."""
        defaults = {
            "max_tokens": task and task.max_tokens,
            "learning_rate": learning_rate * 10 if self.lora_rank else learning_rate,
            "lora_alpha": 2.0 * self.lora_rank,
        }
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **unset)  # type: ignore[arg-type]

    def load_model(self, name: str, corpus: Iterable[str] | None = None) -> Model:
        """Any model that the run needs, laid out and computed as the run's own is."""
        model = load_model(
            name,
            layout=self.layout,
            rollout_layout=self.rollout_layout,
            dtype=self.dtype,
            remat=self.remat,
            kernels=self.kernels,
            corpus=corpus,
            seed=self.seed,
        )
        return dataclasses.replace(
            model,
            row_length=self.row_length,
            rows_per_device=self.rows_per_device,
            is_training=True,
            step_limits=self.compute_step_limits(model),
        )

    def compute_step_limits(self, model: Model, task: Task | None = None) -> StepLimits | None:
        """Bounds on an update's examples, or None for a recipe that does not sample each step."""
        prompt_count = getattr(self, "prompts_per_step", None)
        if prompt_count is None or self.max_tokens is None:
            return None
        update_count = getattr(self, "updates", getattr(self, "minibatches", 1))
        group_size = getattr(self, "group_size", getattr(self, "samples", 1))
        response_length = min(self.sampling(0).room, model.params.spec.context)
        limits = StepLimits(math.ceil(prompt_count / update_count), group_size, response_length)
        if not task or not task.train:
            return limits

        def count_tokens(problems: Iterable[Problem]) -> list[int]:
            return [len(model.tokenizer.prompt(problem.prompt)) for problem in problems]

        stride = math.ceil(len(task.train) / _MEASURED_PROMPT_COUNT)
        lengths = count_tokens(itertools.islice(task.train, 0, None, stride))
        longest = heapq.nlargest(
            _MEASURED_PROMPT_COUNT,
            task.train,
            key=lambda problem: len(str(problem.prompt).encode()),
        )
        return dataclasses.replace(
            limits,
            mean_prompt_length=math.ceil(sum(lengths) / len(lengths)),
            max_prompt_length=max(lengths + count_tokens(longest)),
        )

    @property
    def optimiser(self) -> Optimiser:
        return Optimiser(self.max_gradient_norm, self.weight_decay)

    def sampling(self, temperature: float) -> Sampling:
        assert self.max_tokens is not None, "call resolved() first"
        return Sampling(self.max_tokens, temperature, stop=self.stop)

    def rate_at(self, step: int) -> float:
        """The learning rate of a step, counted from 0. No step has rate zero."""
        assert self.learning_rate is not None, "call resolved() first"
        if step < self.warmup_steps:
            return self.learning_rate * (step + 1) / self.warmup_steps
        done = (step - self.warmup_steps) / (self.steps - self.warmup_steps)
        shapes = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.learning_rate * shapes[self.schedule]


@dataclass(frozen=True, kw_only=True)
class WarmStartSettings(RunSettings):
    """For recipes that need a model that can already solve some problems."""

    sft_steps: int = 1000
    """If --model has no weights, it first imitates worked solutions for at most so many steps."""
    sft_accuracy: float | None = 0.2
    """That stage ends once this fraction of some training problems is solved."""
    sft_problems: int | None = None
    """How many worked solutions it may see. By default, all."""
    sft_batch_size: int = 16
    """Its examples in each step."""
    sft_learning_rate: float | None = None
    """Its learning rate. By default 1.5e-3, or 1e-5 for a model that has weights."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, sft_steps=1, sft_accuracy=0, sft_problems=1)
        require_at_least(self, sft_batch_size=1, sft_learning_rate=0)

    def resolved(self, task: Task | None, learning_rate: float) -> Self:
        """A fresh model's step is over sooner than it compiles, so give all its steps one shape."""
        settings = super().resolved(task, learning_rate)
        if self.row_length or self.rows_per_device > 1 or not is_from_scratch(self.model):
            return settings
        return dataclasses.replace(settings, row_length=128, rows_per_device=4)

    def of_stage(self, task: Task, steps: int, learning_rate: float | None) -> RunSettings:
        """For a stage of supervised training, whose rate falls to zero within it."""
        stage = dataclasses.replace(self, steps=steps, learning_rate=learning_rate, eval_samples=1)
        stage = dataclasses.replace(stage, schedule="linear", warmup_steps=steps // 10)
        return stage.resolved(task, 2e-3 if is_from_scratch(self.model) else 1e-5)
