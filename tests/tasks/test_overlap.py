import pytest
from hypothesis import given
from hypothesis import strategies as st

from reasonjax.data.problem import Problem
from reasonjax.tasks.overlap import common_subsequence, fingerprint, separate

WORDS = st.lists(st.sampled_from("abc"), max_size=80)


def text(*parts):
    return Problem(" ".join(f"{letter}{i}" for letter, count in parts for i in range(count)))


@given(WORDS, WORDS)
def test_common_subsequence_agrees_with_the_full_table(a, b):
    table = [[0] * (len(b) + 1) for _ in range(len(a) + 1)]
    for i, x in enumerate(a):
        for j, y in enumerate(b):
            table[i + 1][j + 1] = max(table[i][j] + (x == y), table[i][j + 1], table[i + 1][j])
    assert common_subsequence(a, b) == table[-1][-1]


@pytest.mark.parametrize(
    ("a", "b", "equal"),
    [
        ("What is 3+4?", "what  is 3 + 4", True),
        ("Ann's café", "Ann\u2019s cafe\u0301.", True),
        ("Q", [{"role": "system", "content": "S"}, {"role": "user", "content": "Q"}], True),
        ("3+4", "3-4", False),
        ("(1+2)*3", "1+2*3", False),
        ("1.5", "15", False),
        ("Find 5!", "Find 5", False),
    ],
)
def test_equality_ignores_spelling_but_not_mathematics(a, b, equal):
    assert (fingerprint(Problem(a)) == fingerprint(Problem(b))) == equal


@pytest.mark.parametrize(
    ("problem", "similar"),
    [
        (text(("a", 13), ("x", 8)), True),  # 13 of 21
        (text(("a", 13), ("x", 9)), False),  # 13 of 22 is under 0.6
        (text(("a", 12), ("x", 1)), False),  # no run of 13
        (text(("x", 100), ("a", 30)), True),  # quoted in a longer text
    ],
)
def test_similar_takes_a_run_of_words_and_a_long_subsequence(problem, similar):
    held_out = [text(("a", 30))]
    assert separate([problem], held_out, similar=True)[0] == ([] if similar else [problem])
    assert separate([problem], held_out, similar=False) == ([problem], [])


def test_a_shared_instruction_is_not_overlap_and_hides_none():
    held_out = [text(("rule", 40), (f"h{i}x", 15)) for i in range(20)]
    train = [text(("rule", 40), (f"t{i}x", 15)) for i in range(20)]
    copies = [text(("h3x", 15), (f"extra{i}x", 2)) for i in range(6)]
    kept, notes = separate(train + copies, held_out, similar=True)
    assert kept == train
    assert notes[0].startswith("Removed 6 of 26 training problems as similar")
