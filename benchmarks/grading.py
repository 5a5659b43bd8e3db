"""Check the grader against published verdicts, and time it against math-verify alone.

    python benchmarks/grading.py DATA

DATA holds gsm8k/test.jsonl, gsm8k/example_model_solutions.jsonl, math/math500_test.jsonl and
math_model_outputs/math_cot_100.jsonl; docs/evaluation.md says where they come from.
"""

import argparse
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from reasonjax.grading import grade
from reasonjax.grading.pool import stop_workers

type Case = tuple[str, str, bool]  # a response, the reference answer, the published verdict


def read_cases(data: Path) -> dict[str, list[Case]]:
    def rows(name: str) -> list[dict[str, Any]]:
        with (data / name).open(encoding="utf-8") as lines:
            return [json.loads(line) for line in lines]

    return {
        "GSM8K references": [
            (row["answer"], row["answer"].split("####")[1], True)
            for row in rows("gsm8k/test.jsonl")
        ],
        "MATH-500 references": [
            (row["solution"], row["answer"], True) for row in rows("math/math500_test.jsonl")
        ],
        "GSM8K model solutions": [
            (attempt["solution"], row["ground_truth"].rsplit("A:")[-1], attempt["is_correct"])
            for row in rows("gsm8k/example_model_solutions.jsonl")
            for attempt in row.values()
            if isinstance(attempt, dict)
        ],
        "MATH model outputs": [
            (response, row["answer"], verdict)
            for row in rows("math_model_outputs/math_cot_100.jsonl")
            for response, verdict in zip(row["response"], row["score"], strict=True)
        ],
    }


def ours(cases: list[Case]) -> list[bool]:
    grades = grade([case[0] for case in cases], [case[1] for case in cases])
    return [result.correct for result in grades]


def cpu_seconds(function: Callable[[], object]) -> float:
    """CPU time of this process and of any workers, their start-up included."""
    stop_workers()
    start = sum(os.times()[:4])
    function()
    stop_workers()  # a child's time is counted once it has been reaped
    return sum(os.times()[:4]) - start


def compare_speed(cases: list[Case]) -> None:
    from math_verify import parse, verify

    def theirs(cases: list[Case]) -> None:
        references = {answer: parse(answer) for answer in {case[1] for case in cases}}
        for response, answer, _ in cases:
            verify(references[answer], parse(response))

    theirs(cases[:20])  # its import and first use are left out, in its favour
    fast, slow = cpu_seconds(lambda: ours(cases)), cpu_seconds(lambda: theirs(cases))
    print(f"{len(cases)} GSM8K responses: {fast:.2f} CPU-s, against {slow:.2f} for math-verify")
    print(f"ratio: {slow / fast:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Check and time the grader.")
    parser.add_argument("data", type=Path)
    sets = read_cases(parser.parse_args().data)
    for name, cases in sets.items():
        differing = [c for c, right in zip(cases, ours(cases), strict=True) if right != c[2]]
        print(f"{name}: agrees on {len(cases) - len(differing)} of {len(cases)}")
        for response, answer, verdict in differing:
            print(f"  published {verdict} for reference {answer!r}: ...{response[-100:]!r}")
    compare_speed(sets["GSM8K model solutions"])


if __name__ == "__main__":
    main()
