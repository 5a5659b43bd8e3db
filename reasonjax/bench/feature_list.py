"""What `bench features` runs: every recipe and command, as a function of the input's size.

{N} is the size, 1 or 10, and {4N} four times that. Other fields name what `features` prepares.
"""

_TRAIN = "--model {policy} --data {data} {limit} --eval-size 0 --checkpoint-every 0"
_RL = "--steps {2N} --prompts-per-step 4 --group-size 8"
_SAMPLED = "--steps {2N} --problems {8N} --samples 4 --batch-size 8"
_ROUNDS = f"{_RL} --round-problems {{8N}} --verifier-steps {{N}} --verifier-batch-size 8"
_ASKED = "--model {policy} --data {data} {limit} --eval-size {8N}"

RECIPES = {
    "quickstart": "--steps {2N} --sft-steps {2N} --eval-size 0",
    "sft": f"{_TRAIN} --steps {{2N}}",
    "grpo": f"{_TRAIN} {_RL}",
    "ppo": f"{_TRAIN} {_RL}",
    "star": f"{_TRAIN} --rounds 1 --round-steps {{2N}} --problems-per-round {{32N}} "
    "--no-rationalise",
    "rft": f"{_TRAIN} {_SAMPLED}",
    "dpo": f"{_TRAIN} {_SAMPLED}",
    "step-dpo": f"{_TRAIN} {_SAMPLED} --rollouts 4",
    "revise": f"{_TRAIN} {_SAMPLED}",
    "pretrain": f"{_TRAIN} --steps {{2N}}",
    "quiet-star": f"{_TRAIN} --steps {{2N}} --batch-tokens 32 --thought-tokens 2",
    "orm": f"{_TRAIN} {_SAMPLED}",
    "prm": f"{_TRAIN} {_SAMPLED} --rollouts 4",
    "active-prm": f"{_TRAIN} {_SAMPLED} --rollouts 4 --first-labels 1 --budgets 1",
    "reward-model": f"{_TRAIN} {_SAMPLED}",
    "genrm": f"{_TRAIN} {_SAMPLED}",
    "critic": f"{_TRAIN} {_SAMPLED} {_RL} --rollouts 4 --imitation-steps {{N}} --ranker-steps 0",
    "self-play": f"{_TRAIN} {_ROUNDS} --rollouts 4 --first-verifier-steps {{N}}",
    "self-improve": f"{_TRAIN} {_ROUNDS} --rounds 1 --imitation-steps {{N}}",
    "scaling": f"{_TRAIN} {_SAMPLED} --rollouts 4 --eval-size {{4N}} --budgets 4 --search beam",
    "think-act": f"--model {{writer}} --data dialogues:size=200 --eval-size 0 {_RL} --rounds 1 "
    "--sft-steps {N} --sft-batch-size 4 --consistency-steps {N} --consistency-batch-size 8",
    "safety": f"--model {{writer}} --eval-size 0 {_RL} --sft-steps {{2N}} --max-tokens 32",
    "reasoner": f"{_TRAIN} --steps {{N}} --skip safety --star=--no-rationalise",
}

FEATURES = {
    f"train {name}": f"train {name} {flags} --out {{out}}" for name, flags in RECIPES.items()
} | {
    "generate": "generate --model {policy} --think-minimum {8N} --max-tokens 8 1+2",
    "eval": f"eval {_ASKED} --samples 16",
    **{
        f"eval {name}": f"eval {_ASKED} --samples 16 --search {name} --verifier {{prm}}"
        for name in ("weighted", "beam", "lookahead", "mcts", "revise")
    },
    "scale": f"scale budget {_ASKED} --verifier {{prm}} --budgets 4 --search weighted",
    "score": "score --model {prm} {solutions} --json",
    "grade": "grade {solutions} --json",
    "label": "label {solutions} --out {out}.jsonl",
    "dialogues": "dialogues {out}.jsonl --size {500N}",
    "export": "export {prm} {out}",
    "report": "report {runs} --out {out}.html",
    "plan": "plan --model qwen3-8b --tpu v6e-256 --slices {N} --json",
    "doctor": "doctor",
}
