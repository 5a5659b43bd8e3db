"""Times TRL on a job: `run_trl.py JOB RESULT`. The formats are in workloads.py."""

import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from recorder import Recorder
from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from workloads import reward

type Job = dict[str, Any]


def shared_settings(job: Job) -> dict[str, Any]:
    return {
        "output_dir": job["scratch"],
        "max_steps": job["steps"],
        "seed": job["seed"],
        "use_cpu": job["device"] == "cpu",
        "model_init_kwargs": {"dtype": torch.float32},
        "bf16": job["autocast"],
        "activation_checkpointing": job["checkpointing"],
        "optim": "adamw_torch_fused",
        "learning_rate": job["learning_rate"],
        "lr_scheduler_type": "constant",
        "adam_beta1": job["adam_b1"],
        "adam_beta2": job["adam_b2"],
        "adam_epsilon": job["adam_epsilon"],
        "weight_decay": job["weight_decay"],
        "max_grad_norm": job["max_gradient_norm"],
        "shuffle_dataset": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def lora(job: Job) -> LoraConfig | None:
    if not job["lora_rank"]:
        return None
    return LoraConfig(
        r=job["lora_rank"],
        lora_alpha=job["lora_alpha"],
        target_modules="all-linear",
        task_type="CAUSAL_LM",
    )


def synchronize_device() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def get_continuous_batching_config(job: Job, sequence_count: int) -> dict[str, Any]:
    if job["device"] == "gpu":
        return {}
    # The default cache takes half of the host's memory. This one holds every sequence at its
    # maximum length, in pages small enough that a group shares most of its prompt.
    page_size = 16
    max_length = max(len(one["prompt_ids"]) for one in job["examples"]) + job["max_tokens"]
    return {
        "page_size": page_size,
        "num_blocks": sequence_count * (math.ceil(max_length / page_size) + 1),
        "max_batch_tokens": 256,
    }


def grpo_trainer(job: Job, recorder: Recorder) -> GRPOTrainer:
    def measured_reward(completion_ids: list[list[int]], **columns: Any) -> list[float]:
        recorder.lengths += map(len, completion_ids)
        return reward(**columns)

    prompts = [example["prompt"] for example in job["examples"]]
    sequence_count = job["prompts_per_step"] * job["group_size"]
    micro_batch_size = job["micro_batch_size"] or sequence_count
    trainer = GRPOTrainer(
        model=job["model"],
        processing_class=AutoTokenizer.from_pretrained(job["model"], padding_side="left"),
        reward_funcs=measured_reward,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        peft_config=lora(job),
        args=GRPOConfig(
            # TRL sorts a step's sequences by length and pads each micro-batch separately.
            per_device_train_batch_size=micro_batch_size,
            gradient_accumulation_steps=sequence_count // micro_batch_size,
            use_transformers_continuous_batching=job["rollout"] == "continuous",
            transformers_continuous_batching_config=get_continuous_batching_config(
                job, sequence_count
            ),
            num_generations=job["group_size"],
            max_completion_length=job["max_tokens"],
            temperature=job["temperature"],
            top_k=0,
            beta=job["beta"],
            epsilon=job["clip"],
            loss_type="grpo",
            use_bias_correction_kl=False,
            **shared_settings(job),
        ),
    )
    if trainer._tokenize_prompts(prompts)[0] != [one["prompt_ids"] for one in job["examples"]]:
        sys.exit("TRL's prompts are not the job's tokens.")
    if set(trainer.eos_token_ids) != set(job["end_ids"]):
        sys.exit("TRL's end tokens are not the job's.")

    # The policy's pass has gradients. On-policy, the only pass without them is the reference's.
    logprobs = trainer._get_per_token_logps_and_entropies

    def compute_reference_logprobs(*args: Any, **kwargs: Any) -> Any:
        result = logprobs(*args, **kwargs)
        synchronize_device()
        return result

    reference = recorder.timed("reference", compute_reference_logprobs)
    trainer._get_per_token_logps_and_entropies = lambda *args, **kwargs: (
        logprobs if torch.is_grad_enabled() else reference
    )(*args, **kwargs)
    trainer._generate = recorder.timed("rollout", trainer._generate)
    return trainer


def sft_trainer(job: Job) -> SFTTrainer:
    rows = [
        {
            "input_ids": example["prompt_ids"] + example["answer_ids"],
            "labels": [-100] * len(example["prompt_ids"]) + example["answer_ids"],
        }
        for example in job["examples"]
    ]
    return SFTTrainer(
        model=job["model"],
        train_dataset=Dataset.from_list(rows),
        peft_config=lora(job),
        args=SFTConfig(
            per_device_train_batch_size=job["prompts_per_step"],
            train_sampling_strategy="sequential",
            max_length=None,
            **shared_settings(job),
        ),
    )


class StepTimer(TrainerCallback):
    """The update runs from the first micro-batch's loss to the end of the optimiser's step."""

    def __init__(self, trainer: GRPOTrainer | SFTTrainer, recorder: Recorder) -> None:
        self.recorder = recorder
        self.losses: list[torch.Tensor] = []
        compute_loss = trainer.compute_loss

        def record_loss(*args: Any, **kwargs: Any) -> Any:
            if not self.losses:
                self.start = time.perf_counter()
            loss = compute_loss(*args, **kwargs)
            self.losses.append(loss.detach())
            return loss

        trainer.compute_loss = record_loss

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        synchronize_device()
        self.recorder.parts["update"] = time.perf_counter() - self.start
        self.recorder.end_step(float(sum(self.losses)))
        self.losses = []


def main(job_file: str, result_file: str) -> None:
    job = json.loads(Path(job_file).read_text())
    recorder = Recorder()
    trainer = grpo_trainer(job, recorder) if job["method"] == "grpo" else sft_trainer(job)
    trainer.add_callback(StepTimer(trainer, recorder))
    trainer.train()
    # With autocast, TRL's continuous batching converts the policy's weights to bfloat16.
    converts_weights = job["autocast"] and job["rollout"] == "continuous"
    dtypes = {weight.dtype for weight in trainer.model.parameters()}
    if dtypes != {torch.float32} and not converts_weights:
        sys.exit(f"TRL's weights have dtypes {dtypes}; expected float32.")
    if (trainer.model.device.type == "cuda") != (job["device"] == "gpu"):
        sys.exit(f"TRL ran on {trainer.model.device}; expected {job['device']}.")
    setting = "bf16 autocast" if job["autocast"] else "float32"
    if torch.bfloat16 in dtypes:
        setting += ", bf16 weights"
    if job["device"] == "cpu":
        setting += f", {torch.get_num_threads()} threads"
    if job["micro_batch_size"]:
        setting += f", micro-batches of {job['micro_batch_size']}"
    recorder.write(result_file, setting, ["trl", "torch", "transformers", "peft"])


if __name__ == "__main__":
    main(*sys.argv[1:])
