"""Runs a job with reasonjax at its default settings, by the calls that `reasonjax train` makes."""

import dataclasses
import json
import sys
from pathlib import Path

import jax
from recorder import Recorder
from workloads import reward

from reasonjax.config import narrowed
from reasonjax.data.problem import Problem
from reasonjax.loop import Step, starting_model
from reasonjax.loop.steps import learn
from reasonjax.methods.grpo import GrpoSettings, grpo
from reasonjax.methods.sft import SftSettings, sft
from reasonjax.rewards import function_scorer
from reasonjax.tasks.task import Task
from reasonjax.update import initial_state

SHARED = (
    *("model", "steps", "seed", "prompts_per_step", "group_size", "max_tokens", "temperature"),
    *("learning_rate", "weight_decay", "max_gradient_norm", "lora_rank", "lora_alpha"),
    "kl_estimator",
)


def main(job_file: str, result_file: str) -> None:
    job = json.loads(Path(job_file).read_text())
    size, recorder = job["prompts_per_step"], Recorder()
    settings = GrpoSettings(
        **{name: job[name] for name in SHARED},
        kl=job["beta"],
        logged_samples=job["group_size"] * size,  # their lengths give the floor
        remat="on" if job["checkpointing"] else "auto",
    )
    problems = [Problem(one["question"], solution=one.get("answer")) for one in job["examples"]]
    task = Task("benchmark", problems, [], lambda problems, responses: [])
    model = starting_model(settings, task)
    if job["method"] == "grpo":
        model = dataclasses.replace(model, step_limits=settings.compute_step_limits(model, task))
    for problem, example in zip(problems, job["examples"], strict=True):
        assert model.tokenizer.prompt(problem.prompt) == example["prompt_ids"]
    state = initial_state(model.params, model.mesh, with_reference=job["method"] == "grpo")
    compiled: list[str] = []
    for step in range(job["steps"]):
        # One task a step, so that the problems come in the same order as for the peers.
        part = dataclasses.replace(task, train=problems[step * size : (step + 1) * size])
        model = dataclasses.replace(model, params=state.params)
        if job["method"] == "sft":
            method = sft(model, part, narrowed(settings, SftSettings, batch_size=size))
        else:
            method = grpo(model, part, {"hash": function_scorer(reward, "hash")}, settings)
        reference = state.reference and dataclasses.replace(model, params=state.reference)
        experience = method.collect(Step(0, jax.random.key(job["seed"] + step), model, reference))
        state, metrics = learn(model, state, method, experience, settings, step)
        jax.block_until_ready(state)
        # The update waits for the reference's pass, which therefore has no time of its own.
        parts = [part for part in ("rollout", "update") if f"{part}_seconds" in metrics]
        recorder.parts = {part: metrics[f"{part}_seconds"] for part in parts}
        recorder.lengths = [sample["tokens"] for sample in experience.samples]
        recorder.end_step(metrics["loss"])
        if step == 0:
            jax.monitoring.register_event_duration_secs_listener(
                lambda event, seconds, **details: compiled.append(event)
            )
    later = compiled.count("/jax/core/compile/backend_compile_duration")
    setting = f"{model.params.compute.dtype} products, {later} later compilations"
    recorder.write(result_file, setting, ["reasonjax", "jax"])


if __name__ == "__main__":
    main(*sys.argv[1:])
