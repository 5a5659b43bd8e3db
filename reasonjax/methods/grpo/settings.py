"""The choices that make up GRPO and its variants."""

from dataclasses import dataclass, replace
from typing import Literal

from reasonjax.actions.settings import ActionSettings
from reasonjax.config import require_at_least
from reasonjax.errors import UserError
from reasonjax.loop import RunSettings
from reasonjax.sampler import Sampling


@dataclass(frozen=True, kw_only=True)
class GrpoSettings(RunSettings, ActionSettings):
    prompts_per_step: int = 8
    """Problems in each step."""
    group_size: int = 8
    """Samples of each problem."""
    temperature: float = 1.0
    """For sampling and for scoring. There is no top-k or top-p: they would bias the gradient."""
    think_budget: int | None = None
    """Close each thought after so many tokens. --max-tokens then limits the answer alone."""
    think_minimum: int = 0
    """Make a shorter thought go on."""
    dynamic_sampling: bool = False
    """Replace groups whose rewards are all equal with groups of other problems."""
    min_pass_rate: float = 0.0
    """Likewise replace groups with a smaller fraction of right answers than this."""
    max_pass_rate: float = 1.0
    """And those with a larger one."""
    sampling_rounds: int = 4
    """The most batches of problems that a step samples in search of replacements."""

    reward: tuple[str, ...] = ()
    """'correct' for the task's checker (the default), 'format' for the markers of thoughts and
    actions, FILE.py:NAME, a verifier's folder, judge:MODEL or pairwise-judge:MODEL. May be
    repeated."""
    reward_weight: tuple[float, ...] = ()
    """One for each --reward, in order. By default, all 1."""
    combine: Literal["sum", "normalised", "outrank"] = "sum"
    """Add the rewards; add each one's own advantage; or rank right answers above wrong ones, and
    let the other rewards order each side."""
    supervision: Literal["outcome", "process", "segment"] = "outcome"
    """One reward for a whole sample; one for each step that a PRM scores; or one for each segment
    of a dialogue that a consistency model scores."""
    reduction: Literal["product", "minimum", "last"] = "product"
    """How a PRM's step scores become one, under outcome supervision."""
    length_cushion: int = 0
    """Over so many tokens before --max-tokens, a length reward falls from 0 to -1."""
    baseline: Literal["standardised", "centred", "leave-one-out"] = "standardised"
    """How a group's rewards become advantages."""
    normaliser: Literal["sequence", "token", "constant", "sum"] = "sequence"
    """Weigh every sample alike, or every token alike; or add up a sample's tokens, with or without
    dividing by --max-tokens."""
    mask_truncated: bool = False
    """Leave out samples that reach --max-tokens, instead of counting them as wrong."""

    kl: float = 0.04
    """The weight of the KL to the starting model; 0 keeps no reference."""
    kl_estimator: Literal["exact", "k3", "reward"] = "exact"
    """In the loss, over the whole vocabulary or from the sampled token; or taken off the reward."""
    reference_every: int = 0
    """Steps after which the policy becomes the reference; 0 keeps the starting model."""

    updates: int = 1
    """Split a step's groups into so many batches, and make an update on each."""
    epochs: int = 1
    """Passes over those batches."""
    ratio: Literal["token", "sequence"] = "token"
    """Each token's own ratio to the sampling policy, or their geometric mean over its sample."""
    surrogate: Literal["clipped", "capped"] = "clipped"
    """A token past the clip range gets no gradient; or every token gets one, at a capped ratio."""
    clip: float = 0.2
    """How far below 1 the ratio is clipped."""
    clip_high: float | None = None
    """How far above 1 it is clipped or capped. By default, --clip."""

    on_device: Literal["auto", "on", "off"] = "auto"
    """Compile sampling, rewards and updates into one program: on accelerators, where possible."""
    steps_per_dispatch: int = 10
    """The most steps that such a program runs before the host hears from it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, prompts_per_step=1, group_size=2, temperature=0.01, kl=0)
        require_at_least(self, sampling_rounds=1, length_cushion=0, reference_every=0)
        require_at_least(self, updates=1, epochs=1, clip=0, clip_high=0, steps_per_dispatch=1)
        Sampling(think_budget=self.think_budget, think_minimum=self.think_minimum)
        for is_wrong, message in self._conflicts():
            if is_wrong:
                raise UserError(message)

    def sampling(self, temperature: float) -> Sampling:
        thought = {"think_budget": self.think_budget, "think_minimum": self.think_minimum}
        return replace(super().sampling(temperature), **thought)  # type: ignore[arg-type]

    @property
    def longest(self) -> int:
        """The most tokens that a sample may draw: its answer's, and any thought's."""
        sampling = self.sampling(0)
        return sampling.max_tokens + (sampling.thought_limit or 0)

    def _conflicts(self) -> list[tuple[bool, str]]:
        weights, size = self.reward_weight, self.group_size
        rates = [right / size for right in range(size + 1)]
        return [
            (
                bool(weights) and len(weights) != max(len(self.reward), 1),
                "Give one --reward-weight for each --reward, or none.",
            ),
            (
                not all(abs(weight) < float("inf") for weight in weights),
                "Each --reward-weight must be a finite number.",
            ),
            (
                not any(self.min_pass_rate <= rate <= self.max_pass_rate for rate in rates),
                f"No group of {size} has a pass rate from {self.min_pass_rate} to "
                f"{self.max_pass_rate}. Widen --min-pass-rate and --max-pass-rate, within 0 and 1.",
            ),
            (
                self.updates > self.prompts_per_step,
                "Each update needs a group: lower --updates, or raise --prompts-per-step.",
            ),
            (
                self.combine == "outrank" and self.supervision != "outcome",
                "--combine outrank ranks whole samples. Use it with --supervision outcome.",
            ),
            (
                self.kl_estimator == "reward" and self.combine != "sum",
                f"--combine {self.combine} would rescale the KL. Use --kl-estimator exact.",
            ),
            (
                self.reference_every > 0 and self.kl == 0,
                "With --kl 0 no reference is refreshed. Set --kl, or drop --reference-every.",
            ),
            (
                self.max_tokens is not None and self.length_cushion > self.longest,
                f"--length-cushion must be at most --max-tokens, which is {self.max_tokens}.",
            ),
        ]

    @property
    def chooses_by_pass_rate(self) -> bool:
        return self.min_pass_rate > 0 or self.max_pass_rate < 1

    @property
    def replaces_groups(self) -> bool:
        return self.dynamic_sampling or self.chooses_by_pass_rate

    @property
    def kl_in_loss(self) -> float:
        return 0.0 if self.kl_estimator == "reward" else self.kl
