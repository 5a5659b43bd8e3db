import json

import pytest

from reasonjax.bench.feature_list import FEATURES, RECIPES
from reasonjax.cli import COMMANDS, main
from reasonjax.recipes import recipe_names


def test_every_recipe_and_command_is_listed():
    assert sorted(RECIPES) == recipe_names()
    assert {name.split()[0] for name in FEATURES} == COMMANDS.keys() - {"bench"}


@pytest.mark.slow
def test_the_arithmetic_of_sft_is_six_times_weights_times_tokens(capsys):
    flags = ["--model", "tiny", "--only", "train sft", "--no-command", "--json"]
    main(["bench", "features", *flags])
    small, large = map(json.loads, capsys.readouterr().out.splitlines())
    weights = 3 * (2 * 96 * 96 + 2 * 96 * 48 + 3 * 96 * 256)
    # 2 steps of 16 chains. Each is 31 tokens or fewer, and a few of the first are shared.
    assert small["flops"] == pytest.approx(6 * weights * 2 * 16 * 30, rel=0.15)
    assert large["flops"] == pytest.approx(10 * small["flops"], rel=0.05) and large["python"] > 0
