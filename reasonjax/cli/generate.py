"""`reasonjax generate`: answer one prompt, or chat."""

import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal

import tyro

from reasonjax.actions.settings import LiveActionSettings
from reasonjax.config import narrowed, parse_flags, require_at_least, require_seed
from reasonjax.errors import UserError
from reasonjax.evaluation.settings import MAX_SAMPLES, NEED_NO_VERIFIER, SearchOptions, Strategy
from reasonjax.text.printable import printable

if TYPE_CHECKING:
    from reasonjax.actions.toolbox import Episode
    from reasonjax.chat import Answer


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(SearchOptions, LiveActionSettings):
    """Answer a prompt. Without one, chat: each line of standard input is a message."""

    prompt: Annotated[str | None, tyro.conf.Positional] = None
    """The prompt, or - to read all of standard input as one."""
    model: str
    """A card in models/, a Hugging Face id or folder, or a run folder."""
    system: str | None = None
    """A system message."""
    temperature: float | None = None
    """0 is greedy. By default 0, or 0.7 with --search."""
    top_k: int = 0
    """Draw from the likeliest so many words; 0 keeps all."""
    top_p: float = 1.0
    """Draw from the fewest words whose probabilities add up to this."""
    max_tokens: int = 256
    """The limit on the response."""
    stop: tuple[str, ...] = ()
    """Text that ends the response."""
    think_budget: int | None = None
    """Close the thought after so many tokens. --max-tokens then limits the answer alone."""
    think_minimum: int = 0
    """Make a shorter thought go on."""
    show_thinking: bool = False
    """Print the thought too."""
    search: Strategy | None = None
    """Spend --samples on the answer, in this way."""
    samples: int = 8
    """The search's budget, N."""
    verifier: str | None = None
    """What guides it: a trained verifier, judge:MODEL or FILE.py:NAME."""
    reduction: Literal["product", "minimum", "last"] = "product"
    """How a PRM's step scores become one."""
    seed: int = 0
    """Decides the sample."""
    layout: str = "auto"
    """A name in configs/layouts.toml, or sizes such as data=2,tensor=4."""
    json: bool = False
    """Print an object for each answer: text, stop_reason, tokens, logprobs, and any thinking."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_seed(self.seed)
        require_at_least(self, samples=1)
        mistakes = {
            f"--samples is {self.samples}; the limit is {MAX_SAMPLES}.": self.samples > MAX_SAMPLES,
            f"--search {self.search} needs a --verifier.": (
                self.search not in (None, *NEED_NO_VERIFIER) and not self.verifier
            ),
            "--verifier guides a --search. Name one.": self.verifier and not self.search,
            "The checker needs a reference. Give another --verifier.": self.verifier == "checker",
            "Greedy samples are all the same. Raise --temperature.": (
                self.search and self.temperature == 0
            ),
            "The prompt is empty. Leave it out to chat.": self.prompt == "",
        }
        for message in (message for message, is_made in mistakes.items() if is_made):
            raise UserError(message)


def main(arguments: list[str]) -> None:
    settings = parse_flags(GenerateSettings, arguments, "reasonjax generate")
    answer = _open(settings)
    for message in _messages(settings):
        printer = _Printer(settings)
        try:
            printer.finish(answer(message, None if settings.json else printer.show))
        except UserError as error:
            if settings.prompt or not sys.stdin.isatty():
                raise
            print(f"error: {error}", file=sys.stderr)  # the conversation so far is worth keeping


def _messages(settings: GenerateSettings) -> Iterator[str]:
    if settings.prompt:
        text = sys.stdin.read().removesuffix("\n") if settings.prompt == "-" else settings.prompt
        if not text:
            raise UserError("Standard input is empty. Give a prompt.")
        yield text
        return
    if is_typed := sys.stdin.isatty():
        print(
            "Type a message, then Enter. Ctrl-D ends the chat.\n> ",
            end="",
            file=sys.stderr,
            flush=True,
        )
    for line in sys.stdin:
        if line.strip():
            yield line.rstrip("\r\n")
        print("> " * is_typed, end="", file=sys.stderr, flush=True)


def _open(
    settings: GenerateSettings,
) -> Callable[[str, Callable[[str, str], None] | None], "Answer"]:
    import jax

    from reasonjax.chat import OPEN_QUESTIONS, Chat
    from reasonjax.model import load_model, require_policy
    from reasonjax.sampler import Sampling
    from reasonjax.sampler.weights import load_policy
    from reasonjax.search import Searcher, load_verifier
    from reasonjax.search.verifier import check_verifier
    from reasonjax.sharding import hosts
    from reasonjax.words import with_markers

    temperature = (
        0.7 * bool(settings.search) if settings.temperature is None else settings.temperature
    )
    sampling = narrowed(settings, Sampling, temperature=temperature)
    hosts.start()
    if jax.process_count() > 1 and settings.prompt in (None, "-"):
        raise UserError(
            "Several hosts cannot share standard input. Give the prompt as an argument."
        )
    require_policy(settings.model)
    if settings.verifier:
        check_verifier(settings.verifier)
    guide, episode = _actions(settings)
    transform = with_markers if episode else None
    model = load_policy(settings.model, layout=settings.layout, transform=transform)
    system = "\n".join(filter(None, [guide, settings.system]))
    key = jax.random.key(settings.seed)
    chat = Chat(model, sampling, key, system, episode)
    if not (strategy := settings.search):
        return chat.say
    verifier = None
    if settings.verifier:
        load = partial(load_model, layout=settings.layout, trainable=False)
        verifier = load_verifier(settings.verifier, OPEN_QUESTIONS, load, settings.reduction)
    searcher = Searcher(model, OPEN_QUESTIONS, sampling, key, verifier, settings)
    return lambda message, show: chat.search(message, searcher, strategy, settings.samples)


def _actions(settings: GenerateSettings) -> tuple[str, "Episode | None"]:
    from reasonjax.actions.load import load_toolbox
    from reasonjax.tasks.dialogues import services

    if settings.actions == ("simulated",):
        guide, toolbox = services.SYSTEM, services.World({}).toolbox(settings)
    elif found := load_toolbox(settings, _confirm):
        guide, toolbox = found.system_prompt(), found
    else:
        return "", None
    if settings.search:
        raise UserError("A search would run each action many times. Drop --search, or the actions.")
    return guide, toolbox.episode()


def _confirm(message: str) -> bool:
    """Only a person at a terminal can say yes."""
    if not sys.stdin.isatty():
        return False
    print(f"\n{printable(message)}\nSend this email? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


class _Printer:
    """Of one answer, as it grows."""

    def __init__(self, settings: GenerateSettings) -> None:
        from reasonjax.sharding import hosts

        self._settings, self._shown, self._is_quiet = settings, "", not hosts.is_writer()

    def show(self, reply: str, answer: str) -> None:
        text = (reply if self._settings.show_thinking else answer).lstrip()
        if text.startswith(self._shown) and not self._is_quiet:
            print(printable(text[len(self._shown) :]), end="", flush=True)
            self._shown = text

    def finish(self, answer: "Answer") -> None:
        completion, settings = answer.completion, self._settings
        if self._is_quiet:
            return
        if settings.json:
            record = {"text": answer.text, "stop_reason": completion.stop_reason}
            details = {
                "tokens": completion.tokens.tolist(),
                "logprobs": completion.logprobs.tolist(),
            }
            thought = {"thinking": answer.thinking, "thought_tokens": completion.thought_tokens}
            print(json.dumps(record | thought | details), flush=True)
            return
        whole = completion.text if settings.show_thinking else answer.text
        if not whole.lstrip().startswith(self._shown):  # a thought turned up after what was shown
            self._shown = ""
            print()
        self.show(completion.text, answer.text)
        print(flush=True)
        if completion.stop_reason == "length":
            remedy = "; --think-budget would leave room to answer" * (not answer.text)
            print(f"(cut at --max-tokens {settings.max_tokens}{remedy})", file=sys.stderr)
