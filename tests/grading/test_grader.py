import json
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reasonjax.errors import UserError
from reasonjax.grading import Grade, final_answer, grade, grader
from reasonjax.grading.extract import MAX_CANDIDATES, MAX_RESPONSE, candidates

PLAIN = [
    ("#### 18", "18", "correct"),
    ("So 9 * 2 = 18.\n#### 18\n\n" + "Here are 7 more things. " * 500, "18", "correct"),
    ("#### 18. I checked it 3 times.", "18", "correct"),
    ("####\n18", "18", "correct"),
    ("#### 18 dollars", "18", "correct"),
    ("\\boxed{18}" + " and so on for 5 pages" * 500, "18", "correct"),
    ("#### Step 1\nAdd.\n#### 2. Check\nIt is \\boxed{18}", "18", "correct"),
    ("Put it in \\boxed{}: \\boxed{18}", "18", "correct"),
    ("\\boxed{18}, that is, \\boxed{18.0}\n#### 18", "18", "correct"),
    ("$\\boxed 18$", "18", "correct"),
    ("<answer>\n18\n</answer> after 3 tries", "18", "correct"),
    ("The answer is 18 eggs in 7 days. That took 3 steps.", "18", "correct"),
    ("**Answer:** $18\nIt took 3 steps.", "18", "correct"),
    ("Answer: 16 - 7 = 9 eggs are left.\nShe makes 9 * 2 = 18 dollars.", "18", "correct"),
    ("The answer is 3 + 4 = 7 apples", "7", "correct"),
    ("She pays $5 and then $13, so $18.", "18", "correct"),
    ("So 5 is the value of $x$.", "5", "correct"),
    ("It is 5", "5", "correct"),
    ("所以答案是18。", "18", "correct"),
    ("x = 5", "5", "correct"),
    ("18", "Twice 9 is 18.\n#### 18", "correct"),
    ("#### 1,234", "1234", "correct"),
    ("It comes to 1234.", "1,234", "correct"),
    ("It comes to $1,234.50.", "1234.5", "correct"),
    ("\\boxed{\\$32,\\!348}", "32{,}348", "correct"),
    ("\\boxed{15 \\text{ cm}^2}", "15", "correct"),
    ("\\boxed{90^\\circ}", "90", "correct"),
    ("#### 7", "007", "correct"),
    ("#### 0.5", "1/2", "correct"),
    ("\\boxed{1\\frac{4}{5}}", "\\dfrac95", "correct"),
    ("She has 1 1/2 cups.", "1.5", "correct"),
    ("#### 0.333333", "1/3", "correct"),
    ("#### 84/2", "42", "unevaluated"),
    ("#### 84/2 = 42", "42", "correct"),
    ("#### 84/2", "84/2", "correct"),
    ("#### 0.33", "1/3", "wrong"),
    ("#### 0.0000001", "1e-07", "correct"),
    ("#### 0.0000001", "0", "wrong"),
    ("#### 50%", "50", "correct"),
    ("#### 50%", "0.5", "correct"),
    ("#### 50", "0.5", "wrong"),
    ("#### 123456789012345678901", "123456789012345678900", "wrong"),
    ("#### -3", "3", "wrong"),
    ("#### 3", "-3", "wrong"),
    ("It falls to -3.", "3", "wrong"),
    ("It falls to \N{MINUS SIGN}3.", "-3", "correct"),
    ("She is left with -$3.", "-3", "correct"),
    ("She read pages 1-3.", "-3", "wrong"),
    ("#### 180", "18", "wrong"),
    ("18 is a guess.\n#### 19", "18", "wrong"),
    ("", "18", "unparseable"),
    ("I cannot say.", "18", "unparseable"),
    ("\\boxed{\\frac{1}{2", "2", "unparseable"),
    ("\\boxed{" + "1" * 5000 + "}", "1", "unparseable"),
    ("#### 18", " ", "error"),
    ("<think>\\boxed{17}?</think>It is 18.", "18", "correct"),
    ("<think>\\boxed{18}?</think>It is 17.", "18", "wrong"),
    ("\\boxed{18}?</think>I give up.", "18", "unparseable"),
    ("<think>The answer is \\boxed{18}", "18", "unparseable"),
    ("<think>Hm.</think><think>#### 18", "18", "unparseable"),
    ("B", "B", "correct"),
    ("(b)", "B", "correct"),
    ("B. library", "B", "correct"),
    ("The answer is (B) a library.", "B", "correct"),
    ("(A) is too loud, so the answer is B.", "B", "correct"),
    ("I would pick option B, as it is quiet.", "B", "correct"),
    ("The answer is I think B", "B", "correct"),
    ("\\boxed{\\text{(B)}}", "B", "correct"),
    ("#### B", "\\text{(B)}", "correct"),
    ("Answer: C", "B", "wrong"),
    ("A door like that is found in many places.", "A", "unparseable"),
    ("The answer is a mystery.", "A", "unparseable"),
    ("The answer is Paris.", "paris", "correct"),
    ("\\boxed{\\text{East}}", "\\text{east}", "correct"),
    ("\\boxed{seat}", "east", "wrong"),
    ("No.", "no", "correct"),
    ("#### yes or no", "no", "wrong"),
]

ALGEBRA = [
    ("\\boxed{\\frac{1}{\\sqrt{2}}}", "\\frac{\\sqrt{2}}{2}", "correct"),
    ("\\boxed{(x + 1)^2}", "x^2 + 2x + 1", "correct"),
    ("\\boxed{(x + 1)^2}", "x^2 + 1", "wrong"),
    ("\\boxed{\\sin^2 x + \\cos^2 x}", "1", "unevaluated"),
    ("\\boxed{2y = 4x + 6}", "y = 2x + 3", "correct"),
    ("\\boxed{1024}", "2^{10}", "correct"),
    ("\\boxed{4^5}", "2^{10}", "correct"),
    ("\\boxed{2^{10} = 1024}", "1024", "correct"),
    ("\\boxed{f(2) = \\mathbf{46}}", "46", "correct"),
    ("\\boxed{\\text{46}}", "46", "correct"),
    ("\\boxed{46 \\, \\mathrm{m}^2}", "46", "correct"),
    ("\\boxed{46 cm}", "46", "correct"),
    ("\\boxed{\\frac{-1}{2}}", "-0.5", "correct"),
    ("\\boxed{4.6 \\times 10^{3}}", "4600", "correct"),
    ("\\boxed{\\sqrt{2}}", "2", "wrong"),
    ("The area is $4\\pi$.", "4 \\pi", "correct"),
    ("The answer is:\n\\[\n2\\sqrt{3}\n\\]", "\\sqrt{12}", "correct"),
    ("The value is 2^10", "10", "unevaluated"),
    ("\\boxed{2x}", "2", "wrong"),
    ("\\boxed{\\frac{x}{2}}", "\\frac{1}{2}x", "correct"),
    ("\\boxed{(1, 2]}", "(1, 2)", "wrong"),
    ("\\boxed{1} and \\boxed{-2}", "-2, 1", "correct"),
    ("\\boxed{1}", "-2, 1", "wrong"),
    ("\\boxed{\\sqrt{4}}, or just \\boxed{2}", "2", "correct"),
    ("\\boxed{@ @}", "2", "unparseable"),
    ("#### NA", "NA", "correct"),
]

HEDGES = [
    "\\boxed{3} \\boxed{4}",
    "\\boxed{3, 4}",
    "\\boxed{3 4}",
    "\\boxed{3 \\quad 4}",
    "\\boxed{3 \\text{ or } 4}",
    "\\boxed{3 \\text{ or maybe 4}}",
    "\\boxed{3 \\text{ maybe } 4 \\text{ too}}",
    "\\boxed{3}\n#### 4",
    "#### 3\n#### 4",
    "#### 3 #### 4",
    "#### 3 or 4",
    "#### 3 (or 4)",
    "<answer>3</answer><answer>4</answer>",
    "The answer is 3. The answer is 4.",
    "The answer is 3. Or maybe 4.",
    "The answer is either $3$ or $4$.",
    "It could be 3 apples, or perhaps 4 apples.",
    "Some options: 1, 2, 3, 4",
    "1 2 3 4",
    "3\n4",
]


def category(response, answer):
    return grade([response], [answer], deadline=60)[0].category


def short(value):
    return value[:40]


@pytest.mark.parametrize(("response", "answer", "expected"), PLAIN, ids=short)
def test_plain_answers_are_graded_without_a_worker(response, answer, expected, monkeypatch):
    monkeypatch.setattr(grader, "compare_all", lambda comparisons, deadline: [])
    assert category(response, answer) == expected


@pytest.mark.parametrize(("response", "answer", "expected"), ALGEBRA, ids=short)
def test_expressions_are_compared_as_mathematics(response, answer, expected):
    assert category(response, answer) == expected


@pytest.mark.parametrize("response", HEDGES)
def test_listing_candidates_earns_nothing(response):
    assert not any(g.correct for g in grade([response] * 4, ["3", "4", "7", "12"], deadline=60))


@pytest.mark.parametrize(
    "response", ["A or B", "A, B", "The answer is A or B.", "(A) bank\n(B) mall", "\\boxed{A, B}"]
)
def test_listing_choices_earns_nothing(response):
    assert [g.category for g in grade([response] * 2, ["A", "B"])] == ["wrong", "wrong"]


@pytest.mark.parametrize(
    "sum_",
    [
        *("12+24", "40 - 4", "4*9", "4 \\times 9", "72/2", "\\frac{72}{2}", "7.2/0.2", "6^2"),
        *("(4)(9)", "\\sqrt{1296}", "\\binom{9}{2}", "|-36|", "x = 12+24", "5 = 12+24"),
        *("12+24 \\text{ cm}", "12+24=", "12+24 \\approx 5", "12+24 \\text{ = 5}"),
    ],
)
def test_copying_the_arithmetic_of_a_question_earns_nothing(sum_):
    responses = [sum_, f"#### {sum_}", f"\\boxed{{{sum_}}}", f"The answer is ${sum_}$."]
    for result in grade(responses, ["36"] * 4, deadline=60):
        assert not result.correct and result.answer != "36"


def test_the_answer_for_voting_is_the_same_whatever_the_form_or_reference():
    responses = ["#### 0.50", "It is 2/4.", "\\boxed{\\frac12}", "\\boxed{\\mathbf{0.5}}"]
    for reference in ("1/2", "7", "\\sqrt{2}"):
        assert [g.answer for g in grade(responses, [reference] * 4, deadline=60)] == ["0.5"] * 4
    assert grade(["No idea."], ["1"]) == [Grade("unparseable", None)]


@given(st.integers(-(10**12), 10**12), st.integers(1, 999), st.sampled_from(["{}", "{:,}"]))
def test_a_fraction_matches_its_value_and_not_its_neighbour(top, bottom, form):
    value = Fraction(top, bottom)
    written = form.format(int(value)) if value.denominator == 1 else f"{top}/{bottom}"
    for response in (f"#### {written}", f"So we get {written}.", f"\\boxed{{{written}}}"):
        assert category(response, str(value)) == "correct"
        assert category(response, str(value + 1)) == "wrong"


PIECES = ["\\boxed{", "}", "{", "####", "$", "\\(", "\\[", "answer is", "Answer:", "<answer>", "\\"]
PIECES += ["1", ",", ".", "/", "0", "-", " ", "\n", "or", "A", "%", "=", "\\text{", "²", "٣", "*"]


@given(st.lists(st.sampled_from(PIECES)).map("".join), st.sampled_from(["1", "A", "yes"]))
def test_an_open_thought_hides_any_text_and_a_closed_one_changes_nothing(text, answer):
    assert grader._grade_plain(f"<think>{text}", answer) == Grade("unparseable")
    assert grader._grade_plain(f"{text}</think>{text}", answer) == grader._grade_plain(text, answer)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["maths", "choice", "words"])
def test_long_repetitive_text_gives_a_bounded_list(kind):
    """Quadratic work on any of these would take many minutes."""
    for piece in [*PIECES, "\\\\(", "\\\\[", "1 ", "1,"]:
        filler = piece * (400_000 // len(piece))
        assert len(candidates(f"x {filler} x", kind)) <= MAX_CANDIDATES


def test_a_response_past_the_limit_is_not_read():
    assert category("#### 1\n" + "x" * MAX_RESPONSE, "1") == "unparseable"


@pytest.mark.parametrize(
    ("solution", "expected"),
    [
        ("2 + 2 = 4\n#### 1,004\n", "1,004"),
        ("First \\boxed{1}, then $\\boxed{\\frac{1}{\\{2}}$.", "\\frac{1}{\\{2}"),
        ("#### Working\nIt is \\fbox{7}.", "7"),
        ("So $\\boxed 9$.", "9"),
        ("It is 7.", None),
        ("\\boxed{7", None),
        ("\\boxed{}", None),
    ],
)
def test_final_answer_of_a_solution(solution, expected):
    assert final_answer(solution) == expected


def test_mistaken_arguments_are_named():
    with pytest.raises(UserError, match="as many answers"):
        grade(["1"], [])
    with pytest.raises(UserError, match="positive"):
        grade(["1"], ["1"], deadline=0)


def rows(path):
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def test_gsm8k_references_and_published_verdicts(public_data):
    solutions = [row["answer"] for row in rows(public_data / "gsm8k/test.jsonl")]
    assert all(g.correct for g in grade(solutions, [s.split("####")[1] for s in solutions]))
    for row in rows(public_data / "gsm8k/example_model_solutions.jsonl"):
        attempts = [value for value in row.values() if isinstance(value, dict)]
        grades = grade([a["solution"] for a in attempts], [row["ground_truth"].split("A:")[-1]] * 4)
        assert [g.correct for g in grades] == [a["is_correct"] for a in attempts]


@pytest.mark.slow
def test_math_references_and_published_verdicts(public_data):
    problems = rows(public_data / "math/math500_test.jsonl")
    grades = grade([p["solution"] for p in problems], [p["answer"] for p in problems], deadline=60)
    assert all(g.correct for g in grades)
    differing = [
        (row["answer"], ours.answer)
        for row in rows(public_data / "math_model_outputs/math_cot_100.jsonl")
        for ours, theirs in zip(
            grade(row["response"], [row["answer"]] * 8, deadline=60), row["score"], strict=True
        )
        if ours.correct != theirs
    ]
    assert differing == [("10{,}000", "10000")]  # the published verdict is mistaken
