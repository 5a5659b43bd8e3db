import json
import time
from typing import Annotated, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reasonjax.actions.action import ActionError, from_function
from reasonjax.actions.calls import Call, read_call, write_call
from reasonjax.actions.load import load_toolbox
from reasonjax.actions.settings import ActionSettings
from reasonjax.actions.toolbox import Toolbox
from reasonjax.errors import UserError
from reasonjax.text.markers import MARKERS

VALUES = st.text('ab: \n{}"', max_size=12).map(str.strip)


@given(
    st.dictionaries(st.text("abc", min_size=1, max_size=3), VALUES),
    st.sampled_from(["action", "json"]),
)
def test_a_call_is_read_as_it_was_written(arguments, style):
    call = Call("Do it", arguments)
    assert read_call(f"I will. {write_call(call, style)}") == call


@given(st.lists(st.sampled_from([*MARKERS, "a", ":", "\n", " ", "{", '"name"', "}", "[", "1"])))
def test_any_text_is_a_call_or_an_explained_error(parts):
    try:
        assert isinstance(read_call("".join(parts)).name, str)
    except ActionError as error:
        assert str(error).endswith(".")


def get_weather(city: str, days: Annotated[int, "ahead"] = 0, unit: Literal["C", "F"] = "C") -> str:
    """Say what it is like. Raises: the city is unknown."""
    if city == "slow":
        time.sleep(2)
    return f"{ {'Oslo': 3}[city] + days }{unit}"


def observe(episode, body):
    found = episode.act(f"<<action>> {body}\n<</action>>")
    return found if isinstance(found, str) else found()


def test_a_typed_function_describes_itself():
    assert json.loads(from_function(get_weather).definition()) == {
        "name": "Get weather",
        "description": "Say what it is like.",
        "parameters": {
            "city": "text",
            "days": "a whole number: ahead, optional",
            "unit": "one of C, F, optional",
        },
        "exception": "the city is unknown.",
    }


@pytest.mark.parametrize(
    ("body", "observation"),
    [
        ("get weather.\nCity: Oslo\ndays: 2\nunit: f", "5F"),
        ("Get wether\ncity: Oslo", "Did you mean 'Get weather'?"),
        ("Get weather\nOslo", "parameter: value"),
        ("Get weather", "city is missing"),
        ("Get weather\ncity: Oslo\nday: 1", "day is not a parameter"),
        ("Get weather\ncity: Oslo\ndays: soon", "days must be a whole number"),
        ("Get weather\ncity: a\ncity: b", "each parameter once"),
        ("Get weather\ncity: Rome", "Error: KeyError: 'Rome'"),
        ("Get weather\ncity: slow", "no result in 0.2 seconds"),
    ],
)
def test_every_outcome_is_an_observation(body, observation):
    toolbox = Toolbox(
        actions=[from_function(get_weather)], limits=ActionSettings(action_seconds=0.2)
    )
    assert observation in observe(toolbox.episode(), body)


def write_contexts(folder, count):
    folder.mkdir()
    for number in range(count):
        action = {"name": f"Fix gadget{number}.", "description": "Mend it.", "parameters": {}}
        text = f"All about gadget{number}.\r\n#action calls#\r\n{json.dumps(action, indent=1)}"
        (folder / f"{number}.md").write_text(text, encoding="utf-8-sig")
    return str(folder)


def test_a_thousand_local_actions_make_the_prompt_no_longer_than_ten(tmp_path):
    (tmp_path / "tools.py").write_text("def fix_gadget7() -> str:\n    return 'Fixed.'\n")
    few, many = (
        load_toolbox(
            ActionSettings(
                contexts=write_contexts(tmp_path / str(count), count),
                actions=(str(tmp_path / "tools.py"),),
            )
        )
        for count in (10, 1000)
    )
    assert few.system_prompt() == many.system_prompt() and "gadget" not in many.system_prompt()
    episode = many.episode()
    assert "Unknown action" in observe(episode, "Fix gadget7")
    assert (
        "About gadget7.".lower()
        in observe(episode, "Get thinking context\ncontent: my gadget7").lower()
    )
    assert observe(episode, "Fix gadget7") == "Fixed."
    assert "Unknown action" in observe(many.episode(), "Fix gadget7")
    assert "no such context" in observe(episode, "Get thinking context\ncontent: zebra")


def test_global_overrides_built_in_which_overrides_local(tmp_path):
    (tmp_path / "local").mkdir()
    (tmp_path / "local/sums.json").write_text('{"name": "Calculate", "description": "sums"}')
    (tmp_path / "mine.py").write_text("def calculate(expression: str) -> str:\n    return 'mine'\n")
    episode = load_toolbox(
        ActionSettings(actions=("calculate",), contexts=str(tmp_path / "local"))
    ).episode()
    observe(episode, "Get thinking context\ncontent: sums")
    assert observe(episode, "Calculate\nexpression: 1+1") == "2"
    episode = load_toolbox(
        ActionSettings(actions=("calculate", str(tmp_path / "mine.py")))
    ).episode()
    assert observe(episode, "Calculate\nexpression: 1+1") == "mine"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('Intro\n#action calls#\n\n{"name": "A", "description": }', "line 4 is not valid JSON"),
        ('#action calls#\n{"name": "A", "descripton": "x"}', "Did you mean 'description'"),
        (
            '#action calls#\n{"name": "A", "description": "x", "parameters": ["a"]}',
            "write the param",
        ),
        (
            '#action calls#\n[{"name": "A", "description": ""}, {"name": "a.", "description": ""}]',
            "Two",
        ),
    ],
)
def test_a_faulty_context_is_refused_with_its_place(tmp_path, text, message):
    (tmp_path / "a.md").write_text(text)
    with pytest.raises(UserError, match=message):
        load_toolbox(ActionSettings(context=str(tmp_path / "a.md")))
