"""The work that every trainer is timed on, and the files that carry it. Standard library only.

compare.py calls `run_NAME.py JOB RESULT`. A runner keeps its work under `if __name__ ==
"__main__"`, since it is imported once beforehand to compile its libraries' bytecode.

JOB is a JSON object with every field of `Workload`, and:

    model           a local Hugging Face folder. Load its weights as float32.
    architecture    that folder's config.json
    end_ids         the tokens that end a completion; its generation_config.json lists them too
    steps           how many steps to run, the first (compiling) one included
    examples        steps x prompts_per_step objects, to be used in order:
        question        the user's message
        prompt          that message in the model's chat template
        prompt_ids      the tokens of `prompt`, which every trainer must see
        answer          for SFT: the assistant's message
        answer_ids      for SFT: its tokens and the end token. The loss is their mean over a step.
    device          "cpu" or "gpu"
    rollout         for a peer: "static" (one batch), "grouped" (one batch per prompt) or
                    "continuous" (continuous batching)
    autocast        whether PyTorch multiplies matrices faster in bf16 here
    checkpointing   whether to recompute activations: true only after running out of memory
    scratch         an empty folder for the trainer's output

Each step is one update, with no evaluation or checkpoint. GRPO divides advantages by their
group's standard deviation, uses the k3 estimate of the KL, and averages over each completion's
tokens and then over completions. LoRA adapts all seven projections of every layer. A JAX trainer
finds its compilation cache in JAX_COMPILATION_CACHE_DIR.

RESULT is a JSON object, which `recorder.Recorder` writes:

    versions        {package: version}
    setting         a few words on what the runner chose
    steps           an object for each step:
        end             `time.time()` once the step's device work has finished
        loss            the step's loss
        parts           seconds of "rollout", "reference" and "update", where they can be told apart
        lengths         for GRPO: each completion's token count, group by group
"""

import dataclasses
import zlib

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Models with random weights, which prepare.py generates.
TINY = "tiny"  # a Llama with a million parameters
TINY_QWEN = "tiny-qwen"  # the same dimensions in Qwen2's architecture
RANDOM_QWEN = "random-qwen2.5-1.5b"


@dataclasses.dataclass(frozen=True)
class Workload:
    method: str = "grpo"  # or "sft"
    model: str = SMOLLM
    prompts_per_step: int = 2
    # The GSM8K problems nearest to this length are used, so that padding costs a peer little.
    # It counts the prompt, and for SFT the answer too.
    example_tokens: int = 90
    few_shot: bool = False  # fill the prompt with worked problems
    synthetic_problems: bool = False  # random words instead of GSM8K
    group_size: int = 8
    max_tokens: int = 64
    # If not 0, every n-th token of the vocabulary also ends a completion, apart from the
    # commonest. Lengths are then roughly geometric, with no change to any trainer's sampler.
    end_every: int = 0
    # If not 0, the peers accumulate gradients. TRL's micro-batches have this many sequences,
    # and Tunix packs sequences into rows of the maximum sequence length.
    micro_batch_size: int = 0
    temperature: float = 1.0  # with no top-k or top-p
    beta: float = 0.04
    kl_estimator: str = "k3"  # which is all that the peers have
    clip: float = 0.2
    learning_rate: float = 1e-6  # AdamW's, constant
    adam_b1: float = 0.9
    adam_b2: float = 0.999
    adam_epsilon: float = 1e-8
    weight_decay: float = 0.0
    max_gradient_norm: float = 1.0
    lora_rank: int = 0
    lora_alpha: float = 0.0
    seed: int = 0


# Sized so that a peer, which repeats the prompt for each sample, trains on about 2,500 tokens.
WORKLOADS = {
    "standard": Workload(),
    "long-prompt": Workload(
        prompts_per_step=1, example_tokens=700, few_shot=True, group_size=4, max_tokens=12
    ),
    "uneven": Workload(prompts_per_step=1, max_tokens=192, end_every=24),
    "tiny": Workload(model=TINY),
    "lora": Workload(lora_rank=16, lora_alpha=32.0),
    "sft": Workload(method="sft", prompts_per_step=12, example_tokens=192),
}
DEFAULT = list(WORKLOADS)
# For reasonjax alone, to be set beside `standard` and `tiny`: give --peers no names.
WORKLOADS["exact-kl"] = Workload(kl_estimator="exact")
WORKLOADS["tiny-long"] = Workload(model=TINY, max_tokens=640)
WORKLOADS["tiny-wide"] = Workload(model=TINY, prompts_per_step=20)
# With the standard group, which is twice the work for a peer.
WORKLOADS["long-prompt-8"] = dataclasses.replace(WORKLOADS["long-prompt"], group_size=8)
WORKLOADS["long-tailed"] = Workload(
    prompts_per_step=3, group_size=12, max_tokens=768, end_every=19, micro_batch_size=2
)
# A random model samples an end token with probability about 31 / 32 / end_every = 1 / 522.
# Truncated at max_tokens, that geometric distribution has a mean of 512.
WORKLOADS["long-tailed-1.5b"] = Workload(
    model=RANDOM_QWEN,
    synthetic_problems=True,
    prompts_per_step=16,
    group_size=16,
    max_tokens=2048,
    end_every=506,
    micro_batch_size=4,
)


def reward(prompts: list[str], completions: list[str], **columns: object) -> list[float]:
    """A hash of the text: free to compute, and different within a group, so none is skipped."""
    return [zlib.crc32(text.encode()) / 2**32 for text in completions]
