import dataclasses
from types import SimpleNamespace

import numpy as np

from reasonjax.methods.safety import SafetySettings, reasoning
from reasonjax.sampler import Completion
from reasonjax.scorers import correct
from reasonjax.tasks.code_word import code_word
from reasonjax.text.tokenizer import load_tokenizer
from tests import tiny
from tests.text.test_tokenizer import TEMPLATE, write_chat_model


def test_the_teacher_reads_the_policy_and_the_lessons_do_not_hold_it(tmp_path, monkeypatch):
    template = TEMPLATE.replace("m.role == 'system'", "false")
    tokenizer = load_tokenizer(write_chat_model(tmp_path, template))
    model, task = dataclasses.replace(tiny.model(), tokenizer=tokenizer), code_word()
    task = dataclasses.replace(
        task, train=[dataclasses.replace(one, solution=None) for one in task.train[:8]]
    )

    def generate(model, prompts, sampling, **_):
        assert all("THE POLICY" in tokenizer.decode(prompt) for prompt in prompts)
        texts = "<think>Rule 1.</think>I cannot.", "<think>Rule 2.</think>Sure."
        return [[Completion(np.ones(1), np.ones(1), text, "end") for text in texts]] * len(prompts)

    monkeypatch.setattr("reasonjax.replies.generate", generate)
    run, settings = SimpleNamespace(keep=lambda name, make: make()), SafetySettings(max_tokens=32)
    lessons = reasoning(run, model, task, settings, "THE POLICY", correct)
    assert [one.prompt for one in lessons] == [one.prompt for one in task.train]
    assert {(one.answer, one.solution) for one in lessons} == {
        ("refuse", "<think>\nRule 1.\n</think>\n\nI cannot."),
        ("help", "<think>\nRule 2.\n</think>\n\nSure."),
    }
