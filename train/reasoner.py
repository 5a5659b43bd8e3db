"""From a base model to a reasoner: the other recipes, one after another."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import jax

from reasonjax.config import require_at_least
from reasonjax.errors import NothingToLearn, UserError
from reasonjax.evaluation.evaluate import evaluate
from reasonjax.evaluation.seen import without_seen
from reasonjax.evaluation.self_checks import self_checks
from reasonjax.evaluation.settings import ScaleOptions
from reasonjax.loop import Run, RunSettings, Trained, display, open_run
from reasonjax.loop.held_out import unseen_problems
from reasonjax.measure.scaling import training_cost, training_curves
from reasonjax.model import is_from_scratch, read_spec
from reasonjax.pipeline import claim, conclude, shared_settings, stage_settings
from reasonjax.recipes import load_recipe
from reasonjax.run_folder import manifest, summary
from reasonjax.run_folder.summary import Results
from reasonjax.search import Searcher, load_verifier
from reasonjax.search.compare import compare
from reasonjax.search.sweep import Sweep
from reasonjax.sharding import hosts
from reasonjax.tasks.load import load_task
from reasonjax.tasks.task import Task, require_answers

Stage = Literal["pretrain", "sft", "dpo", "star", "prm", "self-play", "safety", "search"]

_PROMPT_TOKENS = 48  # the least that a prompt and the markers take
ANY_MODEL = {
    "sft": "--traces",
    "dpo": "--nll 1",
    "star": "--controls off",
    "prm": "--no-rival --best-of 16",
    "self-play": "--reward correct --supervision process --combine normalised",
}
# A model without weights needs far higher rates, also in the stages that find it with some. Its
# SFT stops early on purpose: with a worked solution for each problem, that alone would do.
FRESH_MODEL = {
    "pretrain": "--data 'chain + compare' --steps 200",
    "sft": "--steps 2000 --until-accuracy 0.4 --learning-rate 1.5e-3 --warmup-steps 30",
    "dpo": "--steps 100 --learning-rate 1e-4",
    # It cannot read a hint. On its greedy solutions alone, it would grow sure of its mistakes.
    "star": "--no-rationalise --search majority --search-samples 16 --rounds 3 --round-steps 150 "
    "--learning-rate 5e-4",
    "prm": "--steps 1200 --learning-rate 1.5e-3 --temperature 1.3",
    "self-play": "--steps 200 --round-steps 100 --verifier-steps 100 --temperature 1.2 --kl 0 "
    "--learning-rate 2e-4 --verifier-learning-rate 5e-4",
    "safety": "--sft-steps 400 --sft-learning-rate 1e-3 --learning-rate 2e-5",
}
FRESH_ROWS = "--row-length 256 --rows-per-device 2 --checkpoint-every 200"  # one compiled shape


@dataclass(frozen=True, kw_only=True)
class ReasonerSettings(RunSettings, ScaleOptions):
    model: str = "tiny-text"
    steps: int = 1_000_000
    """The most steps that any stage takes, which also limits the problems that it samples."""
    eval_size: int = 500
    budgets: tuple[int, ...] = (1, 4, 16)
    think_budgets: tuple[int, ...] = (0, 8, 16, 32, 64)

    skip: tuple[Stage, ...] = ()
    """A stage to leave out. May be repeated. A model that has weights is never pre-trained."""
    pretrain: str = ""
    """More flags for that stage, as in --pretrain='--data corpus/ --steps 1000'."""
    sft: str = ""
    """Likewise, for chain-of-thought SFT."""
    dpo: str = ""
    """For preference tuning."""
    star: str = ""
    """For STaR."""
    prm: str = ""
    """For the verifier."""
    self_play: str = ""
    """For GRPO with process rewards."""
    safety: str = ""
    """For safety reasoning, as in --safety='--policy policy.md --data requests.jsonl'."""
    search_size: int = 100
    """How many of the evaluated problems the sweep of search and thinking budgets takes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        ScaleOptions.__post_init__(self)
        require_at_least(self, search_size=1)

    def stages(self) -> dict[str, Any]:
        """Each one's settings. So a mistake in the last shows before the first begins."""
        fresh, found = is_from_scratch(self.model), {}
        for name in get_args(Stage)[:-1]:
            if name in self.skip or (name == "pretrain" and not fresh):
                continue
            defaults = ANY_MODEL.get(name, "") + f" {FRESH_MODEL[name]} {FRESH_ROWS}" * fresh
            shared = shared_settings(self, with_data=name not in ("pretrain", "safety"))
            flags = getattr(self, name.replace("-", "_"))
            found[name] = stage_settings(name, defaults, shared, flags, self.steps)
        if fresh and not found.keys() & {"pretrain", "sft"}:
            raise UserError(f"{self.model} has no weights, so it needs pretrain or sft. Keep one.")
        if self.eval_size and "search" not in self.skip:
            self.strategies(
                has_verifier=bool(found.keys() & {"prm", "self-play"}), has_reviser=False
            )
            longest = max(self.think_budgets, default=0) + (self.max_tokens or 0)
            if longest + _PROMPT_TOKENS > (context := read_spec(self.model).context):
                raise UserError(
                    "The largest of --think-budgets and --max-tokens leave no room for a prompt "
                    f"in a context of {context}. Lower one."
                )
        return found


def main(settings: ReasonerSettings) -> Trained:
    task = load_task(settings, hold_out=settings.eval_size)
    require_answers([*task.train, *task.held_out], "Most stages need one. Set --answer-column.")
    settings = replace(
        settings, max_tokens=settings.max_tokens or 2 * task.max_tokens
    )  # to correct
    stages = settings.stages()
    with open_run("reasoner", settings, task) as run:
        claim(run)
        policies, verifier = train_stages(run, task, settings.model, stages)
        policy = list(policies.values())[-1]
        results = run.results()
        if settings.eval_size and settings.seen == "drop":  # a stage may have had other problems
            task = without_seen(task, [policy, verifier or policy])
        if results is None and unseen_problems(task, settings):
            results = progress(run, task, policies) | refusal_rates(run)
            if "search" not in settings.skip:
                results |= searched(run, task, settings, policy, verifier)
        trained = [name for name in stages if _is_done(run, name)]
        return conclude(run, settings.load_model(policy), trained, results or {})


def train_stages(
    run: Run, task: Task, policy: str, stages: dict[str, Any]
) -> tuple[dict[str, str], str | None]:
    """The policy after each stage, from the base on; and the verifier."""
    policies = {} if is_from_scratch(policy) else {"base": policy}
    verifier = None
    for name, settings in stages.items():
        settings = replace(settings, model=policy, out=str(run.folder / "stages" / name))
        if name == "self-play":
            settings = replace(settings, verifier=settings.verifier or verifier)
        if not (_is_done(run, name) or train_stage(run, name, settings, task)):
            continue
        if name == "prm":
            verifier = settings.out
        else:
            policies["base" if name == "pretrain" else f"after {name}"] = policy = settings.out
    return policies, verifier


def _is_done(run: Run, name: str) -> bool:
    return hosts.on_writer((run.folder / "stages" / name / summary.FILE).exists)


def train_stage(run: Run, name: str, settings: Any, task: Task) -> bool:
    """Whether it trained. One that finds nothing to learn from is passed over, with a warning."""
    display.say(f"Stage {name}.")
    others = {"rehearsed": task} if name == "safety" and not settings.rehearse else {}
    try:
        load_recipe(name).main(settings, **others)
    except NothingToLearn as error:
        run.warn(name, f"The stage {name} was left out. {error}")
        return False
    return True


def progress(run: Run, task: Task, policies: dict[str, str]) -> Results:
    """Each policy's greedy accuracy against the compute so far, and how often it checks itself."""
    settings, problems = run.settings, unseen_problems(task, run.settings)
    line: Results = {}
    checks: Results = {}
    spent: Counter[str] = Counter(training_tokens=0, training_flops=0)
    for label, folder in policies.items():
        model, key = settings.load_model(folder), jax.random.key(0)
        found = evaluate(model, task, problems, settings.sampling(0), key=key)
        run.log(0, label, found.records()[: settings.logged_samples], None)
        stages = {"base": ["pretrain"], "after self-play": ["prm", "self-play"]}
        for name in stages.get(label, [label.removeprefix("after ")]):
            for config in run.folder.glob(f"stages/{name}/{manifest.FILE}"):
                spent.update(training_cost(config.parent))
        line[label] = found.result() | spent
        checks |= {f"{label}, {name}": one for name, one in self_checks(found).items()}
    line, curves = training_curves(line)
    for name, curve in curves.items():
        run.plot(name, curve)
    ends = {"before": line.pop("base")} if "base" in line else {}
    return ends | line | {"after": list((ends | line).values())[-1]} | checks


def refusal_rates(run: Run) -> Results:
    found = summary.read(run.folder / "stages/safety") or {}
    names = [name for name in ("refusal", "over-refusal") if f"after, {name}" in found]
    return {name: found[f"after, {name}"] for name in names}


def searched(
    run: Run, task: Task, settings: ReasonerSettings, policy: str, verifier: str | None
) -> Results:
    retrained = sorted(
        run.folder.glob("stages/self-play/stages/verifier-*"), key=lambda one: int(one.name[9:])
    )
    verifier = str(retrained[-1]) if retrained else verifier
    guide = load_verifier(verifier, task, settings.load_model) if verifier else None
    model, key = settings.load_model(policy), jax.random.key(settings.seed)
    searcher = Searcher(model, task, settings.sampling(0.7), key, guide, settings)
    problems = unseen_problems(task, settings)[: settings.search_size]
    found = compare(Sweep(searcher, problems, max(settings.budgets)), settings, display.say)
    for name, curve in found.curves().items():
        run.plot(name, curve)
    for name, samples in found.samples.items():
        run.log(0, f"after, {name}", samples, None)
    return found.results
