"""The manual's commands and links hold, and its example of a new recipe runs."""

import re
import shlex
from pathlib import Path

import pytest

from reasonjax import cli, config
from tests import tiny
from tests.runs import train_apart

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands():
    for page in PAGES:
        for block in blocks(page, "sh|bash"):
            variables = dict(re.findall(r'^(\w+)="(.*)"$', block, re.MULTILINE))
            for line in (
                re.sub(r"\$(\w+)", lambda m, v=variables: v.get(m[1], m[0]), block)
                .replace("\\\n", "")
                .splitlines()
            ):
                if match := re.match(r"(?:uv run )?reasonjax (.*)", line):
                    yield match[1]


class Parsed(BaseException):
    pass


@pytest.mark.parametrize(
    "command", [one for one in commands() if not re.match(r"train \S+\.py", one)]
)
def test_a_command_is_accepted_as_it_is_written(command, monkeypatch):
    def stop_after_parsing(*arguments, **options):
        config.parse_flags(*arguments, **options)
        raise Parsed

    name, *_ = words = shlex.split(command, comments=True)
    monkeypatch.setattr(f"reasonjax.cli.{name}.parse_flags", stop_after_parsing)
    with pytest.raises(Parsed):
        cli.main(words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings
            ]


@pytest.mark.slow
def test_a_copied_recipe_learns_a_new_task_by_a_new_loss(tmp_path):
    [code] = blocks(ROOT / "docs/extending.md", "python")
    (tmp_path / "focal.py").write_text(code)
    results = train_apart([tmp_path / "focal.py", "--gamma", 1, "--steps", 300], tmp_path / "run")
    assert results["before"]["accuracy"] < 0.05 and results["after"]["accuracy"] > 0.9
    assert 0 < tiny.read_lines(tmp_path / "run/metrics.jsonl")[-1]["focus"] < 0.5
