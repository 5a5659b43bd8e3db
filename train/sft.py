"""Fine-tune a model on worked solutions."""

from reasonjax.loop import Trained, open_run, starting_model, train
from reasonjax.methods.sft import SftSettings, sft, with_trace_words
from reasonjax.model import is_from_scratch
from reasonjax.tasks.load import load_task


def main(settings: SftSettings) -> Trained:
    task = load_task(settings, hold_out=settings.eval_size)
    rate = 2e-3 if is_from_scratch(settings.model) else 1e-5
    settings = settings.resolved(task, learning_rate=rate)
    with open_run("sft", settings, task) as run:
        model = starting_model(settings, task)
        model = with_trace_words(model) if settings.traces else model
        return train(run, model, task, sft(model, task, settings))
