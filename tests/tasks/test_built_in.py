import dataclasses
import json
import subprocess
import sys
from collections import Counter
from itertools import count, permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reasonjax.data.problem import Problem
from reasonjax.errors import UserError
from reasonjax.tasks import addition, compare, countdown, least_n
from reasonjax.tasks.load import BUILT_IN, load_task
from reasonjax.tasks.settings import DataSettings


def load(data):
    return load_task(DataSettings(data=data))


def pairs(problems):
    return {(problem.columns["a"], problem.columns["b"]) for problem in problems}


# Dialogues and refusals have tests of their own.
@pytest.mark.parametrize("name", sorted(BUILT_IN.keys() - {"dialogues", "code-word"}))
def test_held_out_problems_are_many_distinct_and_unseen(name):
    task = load(name)
    held_out = {problem.question for problem in task.held_out}
    assert len(held_out) == len(task.held_out) >= 1000
    assert held_out.isdisjoint(problem.question for problem in task.train)
    problems = [*task.train[:1000], *task.held_out]
    assert all(verdict.correct for verdict in task.check(problems, [p.solution for p in problems]))
    assert max(len(problem.solution) for problem in problems) < task.max_tokens
    assert Problem(**json.loads(json.dumps(dataclasses.asdict(problems[0])))) == problems[0]


def test_problems_are_the_same_in_another_process_and_need_no_heavy_library():
    script = (
        "import sys; from reasonjax.tasks.load import *\n"
        "task = load_task(DataSettings(data='compare:size=5'))\n"
        "print(task.train, task.held_out[-1], {'jax', 'grain', 'pyarrow'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    task = load("compare:size=5")
    assert printed == f"{task.train} {task.held_out[-1]} set()\n"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("adition", "Did you mean 'addition'"),
        ("addition:digit=3", "Did you mean 'digits'"),
        ("addition:digits=5-1", "rising range"),
        ("addition:digits=0", "from 1 to 30"),
        ("addition:digits=1-99999999999999999999999", "from 1 to 30"),
        ("addition:size=99999999", "from 1 to 1,000,000"),
        ("compare:digits=2,shared=2", "from 0 to 1"),
        ("countdown:rules=maybe", "true or false"),
        ("countdown:targets=99999", "too few problems"),
        ("least-n:numbers=3", "too few problems"),
        ("least-n:split=odd", "Unknown split"),
    ],
)
def test_bad_options_are_explained(data, message):
    with pytest.raises(UserError, match=message):
        load(data)


def test_addition_works_a_column_a_line():
    problem = addition.render((478, 385))
    assert (problem.prompt, problem.answer) == ("478+385", "863")
    assert problem.solution == "8+5+0=13\n7+8+1=16\n4+3+1=8\n#### 863"


@pytest.mark.parametrize(
    ("response", "category"),
    [
        ("nonsense\n#### 863\n", "correct"),
        ("#### 864", "wrong"),
        ("863", "unparseable"),
        ("#### 0863", "unparseable"),
        ("#### 863\nmore", "unparseable"),
        ("#### 862\n#### 863", "unparseable"),
        ("", "unparseable"),
    ],
)
def test_addition_reads_the_final_line_strictly(response, category):
    assert addition.check(addition.render((478, 385)), response).category == category


def test_a_sum_is_held_out_in_both_orders_whatever_the_options():
    held_out = load("addition:digits=1-3,size=1").held_out
    assert {problem.stratum for problem in held_out[:100]} == {"1-digit", "2-digit", "3-digit"}
    train = pairs(load("addition:digits=1-2,size=5000").train)
    assert pairs(held_out).isdisjoint(train | {(b, a) for a, b in train})


@given(st.integers(0, 300), st.integers(0, 300))
def test_least_n_agrees_with_counting_up(a, b):
    assert least_n.render((a, b)).answer == str(next(n for n in count() if 3 * n + a >= b))


@pytest.mark.parametrize(
    ("response", "category"),
    [
        ('{"n":4}', "correct"),
        (' {"n": 4}\n', "correct"),
        ('{"n":4', "invalid_json"),
        ('So {"n":4}', "invalid_json"),
        ('{"n":4}{"n":4}', "invalid_json"),
        ('{"n":NaN}', "invalid_json"),
        ("4", "not_object"),
        ('[["n",4]]', "not_object"),
        ('{"n":4,"n":4}', "duplicate_key"),
        ('{"n":4,"m":4}', "wrong_keys"),
        ("{}", "wrong_keys"),
        ('{"n":true}', "wrong_type"),
        ('{"n":"4"}', "wrong_type"),
        ('{"n":4.0}', "wrong_type"),
        ('{"n":-4}', "too_small"),
        ('{"n":5}', "too_large"),
        pytest.param('{"n":' + "9" * 5000 + "}", "too_large", id="long"),
    ],
)
def test_least_n_checks_structure_then_type_then_value(response, category):
    assert least_n.check(least_n.render((2, 12)), response).category == category


def test_always_zero_aces_one_of_three_equal_strata():
    task = load("least-n:size=3")
    problems = task.held_out[:300]
    verdicts = task.check(problems, [task.controls["always 0"]] * 300)
    assert Counter(
        zip((p.stratum for p in problems), (v.correct for v in verdicts), strict=True)
    ) == {
        ("b <= a", True): 100,
        ("gap divisible by 3", False): 100,
        ("other gap", False): 100,
    }


def test_least_n_splits_by_family_or_by_range():
    task = load("least-n:size=2000")
    assert {b - a for a, b in pairs(task.train)}.isdisjoint(b - a for a, b in pairs(task.held_out))
    task = load("least-n:numbers=100-199,split=range,size=2000")
    assert {n for pair in pairs(task.train) for n in pair} == set(range(100, 180))
    assert min(map(max, pairs(task.held_out))) == 180


@pytest.mark.parametrize(
    ("response", "category"),
    [
        (" 4172\n", "correct"),
        ("4172.", "right_but_wordy"),
        ("The larger number is **4,172**.", "right_but_wordy"),
        ("4172 is larger than 4127.", "right_but_wordy"),
        ("4127 is smaller than 4172.", "right_but_wordy"),
        ("4127 < 4172", "right_but_wordy"),
        ("4172>4127", "right_but_wordy"),
        ("Of 4127 and 4172, the answer is 4172", "right_but_wordy"),
        ("4127", "wrong"),
        ("41720", "wrong"),
        ("4172.5", "wrong"),
        ("4127 is larger than 4172.", "wrong"),
        ("The smaller number is 4172.", "wrong"),
        ("4127 or 4172", "unparseable"),
        ("Which number is larger, 4127 or 4172?", "unparseable"),
        ("4172 is larger. 4127 is larger.", "unparseable"),
        ("It is not 4172", "unparseable"),
        ("The second.", "unparseable"),
    ],
)
def test_compare_keeps_format_apart_from_substance(response, category):
    assert compare.check(compare.render((4127, 4172, "larger")), response).category == category


def test_compare_is_balanced_in_position_and_question():
    task = load("compare:digits=3,shared=1,size=400")
    for problems in (task.train, task.held_out[:400]):
        asked = [(p.prompt[-1]["content"], p.answer) for p in problems]
        kinds = Counter(("larger" in text, f"{answer} or" in text) for text, answer in asked)
        assert list(kinds.values()) == [100] * 4
        assert all(a != b and a // 100 == b // 100 for a, b in pairs(problems))


def test_compare_can_ask_one_question_only():
    problems = load("compare:ask=smaller,size=20").train
    assert all(int(p.answer) == min(p.columns["a"], p.columns["b"]) for p in problems)


PUZZLE = Problem("3 5 7 -> 26", "26", columns={"numbers": [3, 5, 7], "target": 26})


@pytest.mark.parametrize(
    ("response", "whole", "steps"),
    [
        ("3 * 7 = 21\n5+21=26\n", "correct", ["correct", "correct"]),
        ("7*3=21", "unfinished", ["correct"]),
        ("7+3=10\n10+5=15", "wrong", ["dead_end"]),
        ("7*3=21\n21-5=26", "wrong_arithmetic", ["correct", "wrong_arithmetic"]),
        ("7/3=2", "wrong_arithmetic", ["wrong_arithmetic"]),
        ("5*5=25", "unavailable_number", ["unavailable_number"]),
        ("7*3=21\n21+7=28", "unavailable_number", ["correct", "unavailable_number"]),
        ("7*3=21\n21+5=26\nDone", "unparseable", ["correct", "correct", "unparseable"]),
        ("", "unparseable", []),
    ],
)
def test_countdown_checks_the_whole_and_each_step(response, whole, steps):
    assert countdown.check(PUZZLE, response).category == whole
    assert countdown.check_steps(PUZZLE, response) == steps


@given(st.lists(st.integers(0, 9), min_size=1, max_size=4))
def test_reachable_targets_are_the_values_of_all_expressions(numbers):
    def values(row):
        found = set(row) if len(row) == 1 else set()
        for cut in range(1, len(row)):
            for a, b in ((a, b) for a in values(row[:cut]) for b in values(row[cut:])):
                found |= {a + b, a * b, abs(a - b)} | ({a // b} if b and a % b == 0 else set())
        return found

    expected = set().union(*map(values, permutations(numbers))) & set(range(25))
    assert {t for t in range(25) if countdown.reachable(tuple(sorted(numbers)), t)} == expected


@given(st.text('0123456789+-*/=#{}":n \n.,<>²٣'))
def test_checkers_give_a_verdict_on_any_text(response):
    verdicts = [
        addition.check(addition.render((478, 385)), response),
        least_n.check(least_n.render((2, 12)), response),
        compare.check(compare.render((4127, 4172, "larger")), response),
        countdown.check(PUZZLE, response),
    ]
    assert not any(verdict.correct for verdict in verdicts)


@pytest.mark.slow
def test_reasoning_gym_is_judged_by_its_own_scorer():
    task = load("reasoning-gym:countdown:size=50")
    assert len(task.held_out) == 10
    assert {p.prompt for p in task.held_out}.isdisjoint(p.prompt for p in task.train)
    problem = task.held_out[0]
    responses = [f"So <answer>({problem.answer})</answer>", "<answer>1</answer>", problem.answer]
    verdicts = task.check([problem] * 4, [*responses, responses[1] + problem.solution])
    assert [v.category for v in verdicts] == ["correct", "wrong", "unparseable", "unparseable"]
    with pytest.raises(UserError, match="Did you mean 'chain_sum'"):
        load("reasoning-gym:chainsum")
    with pytest.raises(UserError, match="refuses its options"):
        load("reasoning-gym:chain_sum:min_terms=0")
