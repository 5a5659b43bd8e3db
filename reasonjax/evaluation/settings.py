"""The settings of `reasonjax eval`, `scale` and `score`. Nothing here imports JAX."""

import dataclasses
from dataclasses import dataclass
from typing import Literal, Self, get_args

from reasonjax.actions.settings import ActionSettings
from reasonjax.config import require_at_least, require_seed
from reasonjax.errors import UserError
from reasonjax.tasks.settings import DataSettings

MAX_SAMPLES = 4096

Strategy = Literal["majority", "best-of-n", "weighted", "beam", "lookahead", "mcts", "revise"]
BY_SELECTION, BY_STEP = ("majority", "best-of-n", "weighted"), ("beam", "lookahead", "mcts")
NEED_NO_VERIFIER: tuple[Strategy, ...] = ("majority", "revise")


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    branching: int = 4
    """In a search over steps, how many are sampled after each one that is kept: M."""
    lookahead: int = 1
    """Greedy steps after which `lookahead` scores a step."""
    selection: Literal["puct", "uct"] = "puct"
    """How `mcts` descends."""
    most_steps: int = 40
    """The last of so many steps runs on to the solution's end."""
    step_tokens: int = 128
    """A longer line counts as several steps."""
    chains: int | None = None
    """How many chains `revise` splits its N attempts into. By default, the square root of N."""

    def __post_init__(self) -> None:
        require_at_least(self, branching=1, lookahead=0, most_steps=1, step_tokens=1, chains=1)


@dataclass(frozen=True, kw_only=True)
class ScaleOptions(SearchOptions):
    search: tuple[Strategy, ...] = ()
    """A strategy to compare; repeat the flag for more. By default, all that can run."""
    budgets: tuple[int, ...] = (1, 4, 16, 64)
    """Best-of-N's N at each point. Other strategies get the N that costs the same."""
    think_budgets: tuple[int, ...] = ()
    """Also answer greedily with each of these limits on the thought."""
    difficulty_samples: int = 4
    """From which the compute-optimal choice estimates a problem's difficulty; 0 leaves it out."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, difficulty_samples=0)
        if not self.budgets or not all(1 <= budget <= MAX_SAMPLES for budget in self.budgets):
            raise UserError(f"Each of --budgets must be from 1 to {MAX_SAMPLES}.")
        if min(self.think_budgets, default=0) < 0:
            raise UserError("Each of --think-budgets must be at least 0.")

    def strategies(self, has_verifier: bool, has_reviser: bool) -> list[Strategy]:
        possible = get_args(Strategy) if has_verifier else NEED_NO_VERIFIER
        if impossible := [name for name in self.search if name not in possible]:
            raise UserError(f"--search {impossible[0]} needs a --verifier.")
        return list(self.search) or [name for name in possible if has_reviser or name != "revise"]


@dataclass(frozen=True, kw_only=True)
class MeasureSettings(DataSettings, ActionSettings):
    model: str
    """A card in models/, a Hugging Face id or folder, or a run folder."""
    eval_size: int | None = None
    """How many problems, drawn at random. By default, all of them."""
    seen: Literal["drop", "keep"] = "drop"
    """What becomes of the problems that the model's run trained on."""
    max_tokens: int | None = None
    """The limit on a response. By default, the task's own."""
    stop: tuple[str, ...] = ()
    """A string that ends a response; nothing after it is graded. Repeat the flag for several."""
    seed: int = 0
    """Decides the samples and the worked examples."""
    layout: str = "auto"
    """How the model is spread over the devices."""
    out: str | None = None
    """A new or empty folder in which to keep the settings, the samples and a report."""

    def __post_init__(self) -> None:
        require_at_least(self, eval_size=1, max_tokens=1)
        require_seed(self.seed)


@dataclass(frozen=True, kw_only=True)
class CheckpointSettings(MeasureSettings):
    model: str
    """A run folder."""


@dataclass(frozen=True, kw_only=True)
class VerifiedSettings(MeasureSettings):
    verifier: str | None = None
    """A trained verifier, judge:MODEL, pairwise-judge:MODEL or FILE.py:NAME; or `checker`, which
    knows the truth, to see what a perfect one would give."""
    reduction: Literal["product", "minimum", "last"] = "product"
    """How a PRM's step scores become one."""


@dataclass(frozen=True, kw_only=True)
class BudgetSettings(ScaleOptions, VerifiedSettings):
    reviser: str | None = None
    """A model from the recipe revise, for that strategy."""
    larger: str | None = None
    """A larger model, to set against --model with search at equal FLOPs."""
    temperature: float = 0.7
    """Of all samples."""

    def __post_init__(self) -> None:
        ScaleOptions.__post_init__(self)
        VerifiedSettings.__post_init__(self)
        require_at_least(self, temperature=0.01)


@dataclass(frozen=True, kw_only=True)
class EvalSettings(SearchOptions, VerifiedSettings):
    base: str | None = None
    """A model to compare with at equal budget: each one once, and each by majority vote."""
    search: Strategy | None = None
    """How to spend several samples. By default a vote, and beside it any verifier's best."""
    samples: int | None = None
    """Samples for each problem. By default 1, or 8 with --search, --base or --verifier."""
    temperature: float | None = None
    """0 is greedy. By default 0 for one sample and 0.7 for several."""
    top_k: int = 0
    """Sample from the k likeliest tokens; 0 keeps all."""
    top_p: float = 1.0
    """Sample from the likeliest tokens that hold this much probability."""
    think_budget: int | None = None
    """Close the thought after so many tokens. --max-tokens then limits the answer alone."""
    think_minimum: int = 0
    """Make a shorter thought go on."""
    prompting: Literal["plain", "zero-shot", "few-shot"] = "plain"
    """The question alone, with "Let's think step by step.", or after worked examples."""
    shots: int | None = None
    """How many worked examples few-shot prompting shows. By default 8."""

    def __post_init__(self) -> None:
        SearchOptions.__post_init__(self)
        VerifiedSettings.__post_init__(self)
        fewest = 2 if self.base or (self.verifier and not self.search) else 1
        require_at_least(self, samples=fewest, shots=1)
        if self.search not in (None, *NEED_NO_VERIFIER) and not self.verifier:
            raise UserError(f"--search {self.search} needs a --verifier.")
        if self.search not in (None, "majority") and self.base:
            raise UserError(
                "--base compares votes. For searches, use reasonjax scale budget --larger."
            )
        if (self.samples or 1) > MAX_SAMPLES:
            raise UserError(f"--samples is {self.samples}; the limit is {MAX_SAMPLES}.")
        if self.shots is not None and self.prompting != "few-shot":
            raise UserError("--shots needs --prompting few-shot.")

    def resolved(self, max_tokens: int) -> Self:
        """With the defaults that depend on other settings, or on the task, filled in."""
        samples = self.samples or (8 if self.search or self.base or self.verifier else 1)
        temperature = 0.7 if samples > 1 else 0.0
        return dataclasses.replace(
            self,
            samples=samples,
            search=self.search or ("majority" if samples > 1 else None),
            temperature=temperature if self.temperature is None else self.temperature,
            max_tokens=max_tokens if self.max_tokens is None else self.max_tokens,
            shots=(self.shots or 8) if self.prompting == "few-shot" else None,
        )


@dataclass(frozen=True, kw_only=True)
class ScoreSettings:
    file: str
    model: str
    """A trained verifier: its run folder, or its export."""
    reduction: Literal["product", "minimum", "last"] = "product"
    """How a PRM's step scores become one."""
    threshold: float = 0.5
    """A step that scores less is called wrong."""
    seen: Literal["drop", "keep"] = "drop"
    """Whether the results cover problems that the verifier's run trained on."""
    layout: str = "auto"
    """How the model is spread over the devices."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of matrix products: bfloat16 where that is faster."""
    out: str | None = None
    """A new or empty folder in which to keep the settings, every score and a report."""

    def __post_init__(self) -> None:
        if not 0 <= self.threshold <= 1:
            raise UserError(f"--threshold is {self.threshold}; it must be from 0 to 1.")
