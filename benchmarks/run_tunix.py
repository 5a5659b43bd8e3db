"""Times Tunix on a job: `run_tunix.py JOB RESULT`. The formats are in workloads.py."""

import functools
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import qwix
from flax import nnx
from recorder import Recorder
from transformers import AutoTokenizer
from tunix.models.llama3 import model as llama
from tunix.models.llama3 import params as llama_params
from tunix.models.qwen2 import model as qwen
from tunix.models.qwen2 import params as qwen_params
from tunix.rl import common, rl_cluster
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rollout.base_rollout import RolloutConfig
from tunix.sft import peft_trainer, utils
from workloads import reward

type Job = dict[str, Any]


def get_compute_dtype(job: Job) -> str:
    """Tunix's Llama has no compute dtype other than that of its weights. Its Qwen2 has one."""
    is_qwen = job["architecture"]["model_type"] == "qwen2"
    return "bfloat16" if is_qwen and job["device"] == "gpu" else "float32"


def load(job: Job, mesh: jax.sharding.Mesh) -> nnx.Module:
    config = job["architecture"]
    dimensions = {
        "num_layers": config["num_hidden_layers"],
        "vocab_size": config["vocab_size"],
        "embed_dim": config["hidden_size"],
        "hidden_dim": config["intermediate_size"],
        "num_heads": config["num_attention_heads"],
        "head_dim": config["hidden_size"] // config["num_attention_heads"],
        "num_kv_heads": config["num_key_value_heads"],
        "rope_theta": config["rope_theta"],
        "norm_eps": config["rms_norm_eps"],
    }
    tied = config["tie_word_embeddings"]
    if config["model_type"] == "qwen2":
        params, dtype = qwen_params, jnp.dtype(get_compute_dtype(job))
        model_config = qwen.ModelConfig(**dimensions, use_tied_embedding=tied, dtype=dtype)
    else:
        # Tunix's Llama ignores its config's rope_theta, and would be another model without this.
        llama.apply_rope = functools.partial(llama.apply_rope, rope_theta=config["rope_theta"])
        params, model_config = llama_params, llama.ModelConfig(**dimensions, weight_tying=tied)
    return params.create_model_from_safe_tensors(
        job["model"], model_config, mesh, dtype=jnp.float32
    )


def load_policy(job: Job, mesh: jax.sharding.Mesh) -> tuple[nnx.Module, nnx.Module | None]:
    """The model to train, and the frozen one that it shares weights with under LoRA."""
    policy, base = load(job, mesh), None
    if job["lora_rank"]:
        provider = qwix.LoraProvider(
            module_path=".*_proj", rank=job["lora_rank"], alpha=job["lora_alpha"]
        )
        base, rngs = policy, nnx.Rngs(job["seed"])
        policy = qwix.apply_lora_to_model(base, provider, **base.get_model_input(), rngs=rngs)
    if job["checkpointing"]:
        policy.config.remat_config = type(policy.config.remat_config).DECODER
    return policy, base


def optimiser(job: Job) -> optax.GradientTransformation:
    adamw = optax.adamw(
        job["learning_rate"],
        b1=job["adam_b1"],
        b2=job["adam_b2"],
        eps=job["adam_epsilon"],
        weight_decay=job["weight_decay"],
    )
    return optax.chain(optax.clip_by_global_norm(job["max_gradient_norm"]), adamw)


def batches(job: Job) -> list[list[dict[str, Any]]]:
    size = job["prompts_per_step"]
    return [job["examples"][step * size : (step + 1) * size] for step in range(job["steps"])]


def waiting(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: jax.block_until_ready(function(*args, **kwargs))


def last_loss(trainer: peft_trainer.PeftTrainer) -> float:
    """Waits for the step: the loss comes from the same program as the new weights."""
    return float(trainer._prev_buffered_train_metrics.loss)


def add_packed_attention_mask() -> None:
    """Tunix's Llama takes no segment_ids, so a packed row would have no attention mask at all."""
    process_ids = common.process_ids

    def process_ids_with_mask(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        tokens, positions, mask, segment_ids = process_ids(*args, **kwargs)
        if mask is None:
            sequence_index = jnp.cumsum(positions == 0, axis=1)
            mask = jnp.tril(sequence_index[:, :, None] == sequence_index[:, None, :])
        return tokens, positions, mask, segment_ids

    common.process_ids = process_ids_with_mask


def grpo_engine(job: Job, mesh: jax.sharding.Mesh) -> rl_cluster.RLEngine:
    longest_prompt = max(len(example["prompt_ids"]) for example in job["examples"])
    roles = (rl_cluster.Role.ACTOR, rl_cluster.Role.REFERENCE, rl_cluster.Role.ROLLOUT)
    policy, base = load_policy(job, mesh)
    # Without chunks, it forms logits for the prompt's tokens too.
    batching = {"compute_logps_chunk_size": job["max_tokens"]}
    if job["micro_batch_size"]:
        # Packing is its only way to avoid padding every completion to max_tokens in the update.
        if job["architecture"]["model_type"] == "llama":
            add_packed_attention_mask()
        batching = {
            "max_seq_tokens_per_device": longest_prompt + job["max_tokens"],
            "compute_logps_micro_batch_size": 1,  # in prompts
            "compute_logps_chunk_size": 128,
        }
    return rl_cluster.RLEngine(
        actor=policy,
        reference=load(job, mesh) if base is None else base,
        tokenizer=AutoTokenizer.from_pretrained(job["model"]),
        cluster_config=rl_cluster.ClusterConfig(
            role_to_mesh=dict.fromkeys(roles, mesh),
            gc_collect_after_weight_sync=False,
            training_config=rl_cluster.RLTrainingConfig(
                actor_optimizer=optimiser(job),
                max_steps=job["steps"],
                eval_every_n_steps=job["steps"] + 1,
                rollout_micro_batch_size=1 if job["rollout"] == "grouped" else None,
                **batching,
            ),
            rollout_config=RolloutConfig(
                max_tokens_to_generate=job["max_tokens"],
                max_prompt_length=longest_prompt,
                kv_cache_size=longest_prompt + job["max_tokens"],
                temperature=job["temperature"],
                eos_tokens=job["end_ids"],
            ),
        ),
    )


def train_grpo(job: Job, mesh: jax.sharding.Mesh, recorder: Recorder) -> None:
    engine = grpo_engine(job, mesh)
    for example in job["examples"]:
        if list(engine.rollout._sampler.tokenize(example["prompt"])) != example["prompt_ids"]:
            sys.exit("Tunix's prompts are not the job's tokens.")
    generate = recorder.timed("rollout", engine.generate)
    update = recorder.timed("update", engine.update_actor)  # it waits for its own work

    def rollout(*args: Any, **kwargs: Any) -> Any:
        # Left alone, it samples every step with the same key.
        engine.cluster_config.rollout_config.seed = job["seed"] + len(recorder.steps)
        output = generate(*args, **kwargs)
        # Tunix drops the end token, which the other trainers count.
        recorder.lengths += [min(len(tokens) + 1, job["max_tokens"]) for tokens in output.tokens]
        return output

    def update_and_end_step(*args: Any, **kwargs: Any) -> None:
        update(*args, **kwargs)
        if engine.actor_trainer.train_steps > len(recorder.steps):  # after the last packed row
            recorder.end_step(last_loss(engine.actor_trainer))

    reference = recorder.timed("reference", waiting(engine.get_ref_per_token_logps))
    engine.generate, engine.update_actor = rollout, update_and_end_step
    engine.get_ref_per_token_logps = reference
    config = GRPOConfig(
        num_generations=job["group_size"],
        beta=job["beta"],
        epsilon=job["clip"],
        kl_loss_mode="low_var_kl",
    )
    prompts = [{"prompts": np.array([one["prompt"] for one in batch])} for batch in batches(job)]
    GRPOLearner(engine, config, reward_fns=reward).train(prompts)


def train_sft(job: Job, mesh: jax.sharding.Mesh, recorder: Recorder) -> None:
    # One length for every step, so that it compiles once.
    length = max(len(one["prompt_ids"]) + len(one["answer_ids"]) for one in job["examples"])

    def model_input(batch: list[dict[str, Any]]) -> dict[str, Any]:
        tokens = np.zeros((len(batch), length), np.int32)
        real, answer = np.zeros((2, *tokens.shape), bool)
        for row, example in enumerate(batch):
            ids = example["prompt_ids"] + example["answer_ids"]
            tokens[row, : len(ids)], real[row, : len(ids)] = ids, True
            answer[row, len(example["prompt_ids"]) : len(ids)] = True
        return {
            "input_tokens": tokens,
            "input_mask": answer,
            "positions": utils.build_positions_from_mask(real),
            "attention_mask": utils.make_causal_attn_mask(real),
        }

    def timed_batches() -> Iterator[dict[str, Any]]:
        for batch in batches(job):
            yield model_input(batch)
            recorder.end_step(last_loss(trainer))  # it asks for more once the step is dispatched

    config = peft_trainer.TrainingConfig(eval_every_n_steps=job["steps"] + 1)
    trainer = peft_trainer.PeftTrainer(load_policy(job, mesh)[0], optimiser(job), config)
    trainer.train(timed_batches())


def main(job_file: str, result_file: str) -> None:
    job = json.loads(Path(job_file).read_text())
    recorder = Recorder()
    mesh = jax.make_mesh((1, 1), ("fsdp", "tp"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    with mesh:
        (train_grpo if job["method"] == "grpo" else train_sft)(job, mesh, recorder)
    setting = get_compute_dtype(job) + (", sequence packing" if job["micro_batch_size"] else "")
    recorder.write(result_file, setting, ["google-tunix", "jax", "flax", "qwix"])


if __name__ == "__main__":
    main(*sys.argv[1:])
