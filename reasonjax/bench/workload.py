"""The step that `plan` estimates and `bench layouts` times. Nothing here imports JAX."""

from dataclasses import dataclass

from reasonjax.config import require_at_least
from reasonjax.errors import UserError

_LARGEST = 2**24


@dataclass(frozen=True, kw_only=True)
class Workload:
    prompts_per_step: int = 256
    """Problems in each step."""
    group_size: int = 8
    """Samples of each problem."""
    prompt_tokens: int = 512
    """The length of every prompt."""
    max_tokens: int = 1024
    """The length of every answer or, with --mean-tokens, their limit."""
    mean_tokens: int | None = None
    """In a plan, the mean length of answers that are long-tailed (lognormal)."""
    kl: float = 0.04
    """The weight of the KL; 0 keeps no reference."""
    lora_rank: int = 0
    """Train adapters of this rank; 0 trains the weights."""
    row_length: int = 8192
    """The most tokens in a packed row, unless one example is longer."""
    rows_per_device: int = 1
    """Rows in a micro-batch."""
    rollout: bool = True
    """Without it, plain training: one given answer for each problem, and no reference."""
    verifier: bool = False
    """In a plan, leave room to train a verifier of the model's size, as self-play does."""

    def __post_init__(self) -> None:
        require_at_least(self, prompts_per_step=1, group_size=1, prompt_tokens=1, max_tokens=1)
        require_at_least(self, kl=0, lora_rank=0, row_length=1, rows_per_device=1)
        if self.mean_tokens is not None and not 1 <= self.mean_tokens <= self.max_tokens:
            raise UserError(
                f"--mean-tokens is {self.mean_tokens}; it must be from 1 to --max-tokens "
                f"({self.max_tokens})."
            )
        for name, value in vars(self).items():
            if isinstance(value, int) and value > _LARGEST:
                flag = name.replace("_", "-")
                raise UserError(f"--{flag} is {value}; it must be at most {_LARGEST}.")

    @property
    def group(self) -> int:
        return self.group_size if self.rollout else 1

    @property
    def samples(self) -> int:
        return self.prompts_per_step * self.group

    @property
    def mean_length(self) -> int:
        return self.mean_tokens or self.max_tokens

    @property
    def answer_tokens(self) -> int:
        """The terms of the loss in one step. Rates are in these tokens."""
        return self.samples * self.mean_length

    @property
    def has_reference(self) -> bool:
        return self.rollout and self.kl > 0

    def require_context(self, context: int) -> None:
        if self.prompt_tokens + self.max_tokens > context:
            raise UserError(
                f"--prompt-tokens {self.prompt_tokens} and --max-tokens {self.max_tokens} exceed "
                f"the model's context of {context}. Lower one of them."
            )

    def train_flags(self) -> str:
        """The same workload, as flags of `reasonjax train grpo` or `reasonjax train sft`."""
        step = f"--batch-size {self.prompts_per_step}"
        if self.rollout:
            step = (
                f"--prompts-per-step {self.prompts_per_step} --group-size {self.group_size} "
                f"--max-tokens {self.max_tokens} --kl {self.kl}"
            )
        rows = f"--row-length {self.row_length} --rows-per-device {self.rows_per_device}"
        return f"{step} {rows}" + (f" --lora-rank {self.lora_rank}" if self.lora_rank else "")


@dataclass(frozen=True, kw_only=True)
class LayoutBench(Workload):
    model: str = "small"
    """A card, a Hugging Face id or folder, or a run folder. Only its architecture is read."""
    layout: tuple[str, ...] = ()
    """A layout to time; repeat the flag for more. By default, the plan's best."""
    rollout_layout: str | None = None
    """The layout for sampling. By default, the plan's choice on a TPU, and else the same."""
    most: int = 10
    """How many of the plan's layouts to time."""
    repeats: int = 3
    """Timed steps, after one that compiles. The median is reported."""
    profile: bool = False
    """Write an XProf trace of one more step under each layout."""
    out: str | None = None
    """A new folder, or gs:// path, for the JSON, plot and traces. By default, one in runs/."""

    prompts_per_step: int = 8
    """Problems in each step. This and the next three default to sizes that suit a CPU."""
    group_size: int = 4
    """Samples of each problem."""
    prompt_tokens: int = 64
    """The length of every prompt."""
    max_tokens: int = 32
    """The length of every answer."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, most=1, repeats=1)
        if self.mean_length != self.max_tokens:
            raise UserError(
                "bench layouts runs every answer to --max-tokens. Use --mean-tokens with "
                "`reasonjax plan` or `reasonjax bench inference`."
            )
