"""Real training steps on random weights and prompts: the sampler, the packer and the update."""

import dataclasses
import time
from typing import Any, NamedTuple

import jax
import numpy as np

from reasonjax.batch import Batch, Example
from reasonjax.bench.random_model import create_random_model
from reasonjax.bench.shapes import get_step_limits
from reasonjax.bench.workload import Workload
from reasonjax.loop.likelihood import likelihood_loss
from reasonjax.methods.grpo import GrpoLoss
from reasonjax.model import add_lora, default_compute
from reasonjax.nn.spec import ModelSpec
from reasonjax.sampler import Sampling, generate
from reasonjax.sharding.layout import Layout
from reasonjax.update import (
    Loss,
    Optimiser,
    add_gradients,
    create_accumulator,
    initial_state,
    place_batch,
    update,
)

_LEARNING_RATE = 1e-6


class Timing(NamedTuple):
    rollout_seconds: float
    update_seconds: float
    loss: float


class Steps:
    """A run whose weights, prompts and advantages are the same on every host and layout."""

    def __init__(self, spec: ModelSpec, work: Workload, layout: Layout, rollout: Layout) -> None:
        mesh, key = layout.mesh(), jax.random.key(0)
        model = create_random_model(spec, default_compute(spec), mesh, rollout.mesh())
        if work.lora_rank:
            model = add_lora(model, work.lora_rank, 2 * work.lora_rank, key)
        self._work = work
        self._model = dataclasses.replace(
            model,
            row_length=work.row_length,
            rows_per_device=work.rows_per_device,
            is_training=True,
            step_limits=get_step_limits(work),
        )
        self._state = initial_state(model.params, mesh, with_reference=work.has_reference)
        self._loss: Loss = GrpoLoss(beta=work.kl) if work.rollout else likelihood_loss
        self._random = np.random.default_rng(0)
        self._batches: list[Batch] = []

    def step(self) -> Timing:
        """Both halves end by fetching their results, so the devices have finished."""
        work, started = self._work, time.perf_counter()
        examples = self._sampled() if work.rollout else self._given()
        collected = time.perf_counter()
        model, self._batches = self._model, self._model.pack(examples)
        shapes = model.get_shapes_to_compile(self._batches[0])
        self._state, metrics = update(
            self._state, self._batches, self._loss, Optimiser(), _LEARNING_RATE, model.mesh, shapes
        )
        rollout_seconds = collected - started if work.rollout else 0.0
        return Timing(rollout_seconds, time.perf_counter() - collected, metrics["loss"])

    def update_bytes(self) -> int:
        """A device's memory in the last update: the state's arrays, and the compiler's count.

        A device's own peak covers the whole process, so it cannot tell layouts apart.
        """
        (params, _, reference), mesh = self._state, self._model.mesh
        batch = place_batch(max(self._batches, key=lambda batch: batch.rows.tokens.size), mesh)
        with jax.set_mesh(mesh), params.compute.precision():
            arguments = create_accumulator(params), params, reference, batch
            program = add_gradients.lower(*arguments, loss=self._loss).compile()
        memory: Any = program.memory_analysis()
        arrays = {id(array): array for array in jax.tree.leaves(self._state)}.values()
        state = sum(array.addressable_shards[0].data.nbytes for array in arrays)
        return state + memory.output_size_in_bytes + memory.temp_size_in_bytes

    def _tokens(self, length: int) -> np.ndarray:
        shape = self._work.prompts_per_step, length
        return self._random.integers(self._model.params.words, size=shape)

    def _given(self) -> list[Example]:
        work = self._work
        pairs = zip(self._tokens(work.prompt_tokens), self._tokens(work.max_tokens), strict=True)
        return [Example.continuation(*pair, weight=1 / work.answer_tokens) for pair in pairs]

    def _sampled(self) -> list[Example]:
        work, model = self._work, dataclasses.replace(self._model, params=self._state.params)
        prompts = self._tokens(work.prompt_tokens).tolist()
        key = jax.random.key(self._random.integers(2**31))
        groups = generate(model, prompts, Sampling(work.max_tokens), samples=work.group, key=key)
        return [
            Example.continuation(
                prompt,
                sample.tokens,
                weight=1 / work.answer_tokens,
                advantage=self._random.normal(),
                sampled_logprob=sample.logprobs,
            )
            for prompt, group in zip(prompts, groups, strict=True)
            for sample in group
        ]
