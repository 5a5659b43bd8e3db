"""Every recipe on two processes, split by FSDP and tensor, with LoRA, killed and resumed."""

import json
import signal

import pytest

from reasonjax.recipes import recipe_names
from tests import tiny
from tests.runs import results

pytestmark = pytest.mark.slow

GROUPS = "--prompts-per-step 16 --group-size 4"
SAMPLED = "--problems 32 --samples 4"
JUDGED = f"{SAMPLED} --best-of 4 --batch-size 8"
ROUNDS = (
    f"{GROUPS} --round-problems 32 --round-samples 4 --verifier-steps 1 --verifier-batch-size 8"
)
FRESH = "--model {card} --sft-steps 2"
# Each one's flags, and some of its results.
RECIPES = {
    "active-prm": (f"{JUDGED} --first-labels 1 --budgets 1", {"active-1", "uniform-1"}),
    "critic": (
        f"{JUDGED} --imitation-steps 1 --ranker-steps 2 --beam-rounds 1",
        {"after", "after, beam search", "drafts, revised"},
    ),
    "dpo": (f"{SAMPLED} --batch-size 4", {"before", "after"}),
    "genrm": (f"{JUDGED} --critiques 2", {"genrm", "genrm-cot", "orm", "majority"}),
    "grpo": (f"{GROUPS} --think-budget 4", {"before", "after"}),
    "orm": (JUDGED, {"orm", "majority"}),
    "ppo": (GROUPS, {"before", "after"}),
    "pretrain": ("--batch-tokens 64", {"before", "after"}),
    "prm": (f"{JUDGED} --labels soft-rollouts --rollouts 4", {"prm", "orm", "majority"}),
    "quickstart": (f"{FRESH} {GROUPS}", {"before", "after"}),
    "quiet-star": ("--thought-tokens 1 --controls 0", {"after, thinking, all tokens"}),
    "reasoner": (
        "--skip safety --star=--no-rationalise --search best-of-n --budgets 2 --think-budgets 2",
        {"before", "after sft", "after self-play", "after", "best-of-n", "thinking, 2 tokens"},
    ),
    "revise": (f"{SAMPLED} --revisions 2", {"after, 2 in sequence", "after, 2 in parallel"}),
    "reward-model": (f"{SAMPLED} --batch-size 4", {"before", "after"}),
    "rft": (SAMPLED, {"before", "after"}),
    "safety": (
        "--model {writer} --data code-word --sft-steps 1 --max-tokens 8 --prompts-per-step 4 "
        "--eval-size 16",
        {"after, refusal", "after, over-refusal"},
    ),
    "scaling": (
        f"{JUDGED} --budgets 1",
        {"majority", "best-of-n", "weighted", "beam", "lookahead", "mcts", "revise"},
    ),
    "self-improve": (
        f"{ROUNDS} --rounds 1 --imitation-steps 1 --best-of 4",
        {"start", "round 1", "after", "after, best of 4"},
    ),
    "self-play": (f"{ROUNDS} --round-steps 1 --first-verifier-steps 1", {"before", "after"}),
    "sft": ("--traces", {"before", "after"}),
    "star": (
        "--rounds 2 --round-steps 1 --problems-per-round 32 --hint ={{{{answer}}}}",
        {"after"},
    ),
    "step-dpo": (f"{SAMPLED} --batch-size 4 --rollouts 4", {"before", "after"}),
    "think-act": (
        "--model {writer} --data dialogues:size=10 --sft-steps 1 --sft-batch-size 1 --max-tokens 8 "
        "--consistency-steps 1 --prompts-per-step 4 --turn-by-turn",
        {"after", "format only", "consistency, rejects changed"},
    ),
}
SPLIT = "--layout fsdp=2,tensor=2 --lora-rank 2 --checkpoint-every 1 --row-length 128"


def was_killed(statuses):
    """One host may notice the other's death before its own kill."""
    return -signal.SIGKILL in statuses and all(statuses)


def test_no_recipe_is_missing():
    assert sorted(RECIPES) == recipe_names()


@pytest.fixture(scope="module")
def outcomes(common, launch, tmp_path_factory, request):
    """Starting two processes is slow, so each pair resumes one recipe and then kills the next."""
    folder = tmp_path_factory.mktemp("every")
    cards = {"card": tiny.write_card(folder), "writer": tiny.write_card(folder, 512)}

    def command(name, kind):
        flags = f"{RECIPES[name][0].format(**cards)} {SPLIT}".split()
        return ["train", name, *common, *flags, "--out", str(folder / name / kind)]

    def run(*commands):
        pair = launch([json.dumps(commands)], hosts=2, devices=2, program=("-m", "tests.killable"))
        outputs = [host.communicate(timeout=900)[0] for host in pair]
        return [host.returncode for host in pair], "\n".join(output[-3000:] for output in outputs)

    ends, resuming = {}, []
    chosen = (item for item in request.session.items if "outcomes" in item.fixturenames)
    for name in (item.callspec.params["name"] for item in chosen):
        ends[name] = run(*resuming, command(name, "straight"), command(name, "killed"))
        resuming = [command(name, "killed")] if was_killed(ends[name][0]) else []
    if resuming:
        statuses, output = run(*resuming)
        assert statuses == [0, 0], output
    return folder, ends


@pytest.mark.parametrize("name", RECIPES)
def test_a_killed_run_resumes_to_the_straight_runs_result(outcomes, name):
    folder, ends = outcomes
    straight, resumed = folder / name / "straight", folder / name / "killed"
    assert was_killed(ends[name][0]), ends[name][1]
    assert RECIPES[name][1] <= set(results(straight)) and results(straight) == results(resumed)
    tiny.assert_same_run(straight, resumed)
    assert (resumed / "report.html").exists()
    logs = [line for log in resumed.rglob("metrics.jsonl") for line in tiny.read_lines(log)]
    assert any(line.get("gradient_norm") for line in logs)
