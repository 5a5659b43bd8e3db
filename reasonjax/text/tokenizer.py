"""Prompts and replies to token ids, and ids back to text."""

import functools
import hashlib
import io
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from etils import epath

from reasonjax.errors import UserError
from reasonjax.text.markers import END_OBSERVATION, IN_REPLIES, MARKERS, OBSERVATION
from reasonjax.text.template import ChatTemplate, Messages
from reasonjax.text.vocabulary import GUARD, JsonVocabulary, PieceVocabulary, continuation

FILES = (  # all that `load_tokenizer` reads
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
    "config.json",
)
BYTE_FALLBACK_WORDS = 512  # below this, 256 pieces for bytes would crowd out the text's own


class Tokenizer:
    """A vocabulary and its chat template. Only the template can write a control token.

    `words` counts the ids in use, and `end_ids` are those that finish a reply.
    """

    def __init__(
        self, vocabulary: JsonVocabulary | PieceVocabulary, end_ids: Iterable[int] = ()
    ) -> None:
        self._vocabulary = vocabulary
        self.words = _words_in_use(vocabulary)
        named = _named_tokens(vocabulary.settings)
        source = _template_source(vocabulary.settings)
        self._template = ChatTemplate(source, named) if source else None

        # Turn markers are not always flagged as special, and Gemma adds plain text such as "\n".
        controls = vocabulary.special | {
            name
            for name in vocabulary.added
            if name.startswith("<|")
            or name in (*IN_REPLIES, *MARKERS)
            or (name.strip() and name in source)
        }
        self._controls = _first_characters(controls)
        self._reply_controls = _first_characters(controls - IN_REPLIES)

        around = self._template.around_reply() if self._template else ("", "", "")
        prompt, self._reply_gap, after = around
        self.opens_thought = prompt.rstrip().endswith("<think>")
        closers = [name for name in sorted(controls) if after.lstrip().startswith(name)]
        closers.append(named.get("eos_token", ""))
        closing_ids = [vocabulary.added[name] for name in closers if name in vocabulary.added]
        # The first closes a turn. Base models often ship a template without listing its closer.
        self.end_ids = tuple(i for i in dict.fromkeys([*closing_ids, *end_ids]) if i < self.words)
        if not self.end_ids:
            raise UserError("The tokenizer has no end token: set eos_token_id in config.json.")

    def encode(self, text: str) -> list[int]:
        """The ids of plain text, with no BOS."""
        return self._ids(_guard(text, self._controls))

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without end tokens. Other markers, such as </think>, are kept."""
        data = b"".join(map(self._token_bytes.__getitem__, ids))
        text = data.decode(errors="replace")
        return text.removeprefix(" ") if self._vocabulary.adds_space else text

    def prompt(self, prompt: str | Messages) -> list[int]:
        """The ids that ask for a reply. A string is one message from the user."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not messages:
            raise UserError("A conversation needs at least one message.")
        messages = [self._guard_message(message) for message in messages]
        if self._template:  # which writes the BOS, if its model has one
            return self._ids(self._template.render(messages))
        text = "\n".join(message["content"] for message in messages)
        suffix = self._vocabulary.settings.get("prompt_suffix", "")
        return self._vocabulary.start + self._ids(text + suffix)

    def response(self, text: str) -> list[int]:
        """The ids of a reply as they follow `prompt(...)`, closed by the end of the turn."""
        if self.opens_thought:
            text = re.sub(r"\A\s*<think>\n?", "", text)
        return [*self.more(self._reply_gap + text), self.end_ids[0]]

    def document(self, text: str, *, ends: bool = True) -> list[int]:
        """The ids of a text outside any conversation, with the BOS if its model has one."""
        end = _named_tokens(self._vocabulary.settings).get("eos_token", "")
        closing = [self._vocabulary.added.get(end, self.end_ids[0])] if ends else []
        return [*self._vocabulary.start, *self.encode(text), *closing]

    def more(self, text: str) -> list[int]:
        """The ids of text that goes on with a reply."""
        return self._following(_guard(text, self._reply_controls))

    def quoted(self, text: str) -> list[int]:
        """The ids of someone else's text inside a reply. No marker in it becomes a token."""
        return self._following(_guard(text, self._controls))

    def ended(self, reply: Sequence[int]) -> list[int]:
        """With an end token, if a stop string or a limit left it without one."""
        return [*reply, *self.end_ids[: not reply or reply[-1] not in self.end_ids]]

    def follow_up(self, text: str) -> list[int]:
        """The ids between a reply's end token and the next reply: a user's message, and its frame.

        Sampled ids can so stay as they are, where rendering the history again would change them.
        """
        message = self._guard_message({"role": "user", "content": text})
        if not self._template:
            suffix = self._vocabulary.settings.get("prompt_suffix", "")
            return self._following(message["content"] + suffix)
        ids = self._ids(self._template.after_reply(message))
        closer = next((at for at, token in enumerate(ids[:2]) if token in self.end_ids), None)
        return (
            self._following(self._template.after_reply(message))
            if closer is None
            else ids[closer + 1 :]
        )

    def observation(self, text: str, most: int | None = None) -> list[int]:
        """The ids of an action's result between its markers, cut if they would be over `most`."""
        opening, closing = (
            [self.token(marker)] if self.has_token(marker) else self.quoted(marker)
            for marker in (OBSERVATION, END_OBSERVATION)
        )
        inner = self.quoted(f" {text}")
        if most is not None and len(inner) > (room := most - len(opening + closing)):
            note = self.quoted(" [cut]")
            inner = inner[: max(room - len(note), 0)] + note
        return opening + inner + closing

    def has_token(self, marker: str) -> bool:
        return marker in self._vocabulary.added

    def token(self, marker: str) -> int:
        return self._vocabulary.added[marker]

    @property
    def is_chat(self) -> bool:
        return self._template is not None

    def spells(self, text: str) -> bool:
        """A tokenizer that was trained on one task knows only that task's characters."""
        try:
            self.encode(text)
        except UserError:
            return False
        return True

    @functools.cached_property
    def lenient(self) -> "Tokenizer":
        """For text that a model wrote: what cannot be spelled becomes the unknown token."""
        old = self._vocabulary
        if not isinstance(old, PieceVocabulary):
            return self
        return Tokenizer(
            PieceVocabulary(old.data, old.settings | {"allow_unknown": True}), self.end_ids
        )

    def with_words(self, words: Iterable[str]) -> "Tokenizer":
        """One more token for each of `words` that has none. Other text keeps its ids."""
        missing = [word for word in dict.fromkeys(words) if not self.has_token(word)]
        if not missing:
            return self
        old = self._vocabulary
        added = {str(at): {"content": word} for at, word in enumerate(missing, old.size)}
        settings = {key: item for key, item in old.settings.items() if key != "model_vocab_size"}
        settings["added_tokens_decoder"] = settings.get("added_tokens_decoder", {}) | added
        return Tokenizer(type(old)(old.data, settings), self.end_ids)

    def token_bytes(self) -> list[bytes]:
        """The bytes that each id adds to decoded text."""
        return self._token_bytes

    def digest(self) -> str:
        """Of its vocabulary's file."""
        return hashlib.sha256(self._vocabulary.data).hexdigest()[:16]

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the files that `load_tokenizer` and transformers read."""
        path = epath.Path(folder)
        path.mkdir(parents=True, exist_ok=True)
        (path / self._vocabulary.file).write_bytes(self._vocabulary.data)
        write_json(path / "tokenizer_config.json", self._vocabulary.settings)
        write_json(path / "generation_config.json", self.special_ids())

    def special_ids(self) -> dict[str, Any]:
        """The start, end and padding ids, as transformers' configs name them."""
        named, added = _named_tokens(self._vocabulary.settings), self._vocabulary.added
        return {
            "bos_token_id": added.get(named.get("bos_token", "")),
            "eos_token_id": list(self.end_ids),
            "pad_token_id": added.get(named.get("pad_token", "")),
        }

    @functools.cached_property
    def _token_bytes(self) -> list[bytes]:
        spell = self._vocabulary.spell
        return [b"" if index in self.end_ids else spell(index) for index in range(self.words)]

    def _guard_message(self, message: dict[str, str]) -> dict[str, str]:
        all_text = isinstance(message, dict) and all(isinstance(v, str) for v in message.values())
        if not (all_text and "role" in message and "content" in message):
            raise UserError(f"A message needs a role and content, as text: {message!r:.100}")
        controls = self._reply_controls if message["role"] == "assistant" else self._controls
        return {key: _guard(value, controls) for key, value in message.items()}

    def _following(self, text: str) -> list[int]:
        return continuation(self._ids, text) if self._vocabulary.adds_space else self._ids(text)

    def _ids(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            nearby = text[max(error.start - 30, 0) : error.end]
            raise UserError(f"The text ending in {nearby!r} is not valid Unicode.") from error
        return self._vocabulary.encode(text)


def _words_in_use(vocabulary: JsonVocabulary | PieceVocabulary) -> int:
    """A model may lack the last special tokens, as Gemma 3 1B does. No text gives them."""
    words = min(vocabulary.size, vocabulary.settings.get("model_vocab_size", vocabulary.size))
    if set(range(words, vocabulary.size)) - {vocabulary.added[t] for t in vocabulary.special}:
        raise UserError(
            f"The tokenizer has {vocabulary.size} words, and the model only {words}. "
            "Use the tokenizer that the model was trained with."
        )
    return words


def _first_characters(tokens: set[str]) -> re.Pattern[str]:
    """Matches the first character of each spelling, so that overlapping ones are all found."""
    groups = itertools.groupby(sorted(t for t in tokens if len(t) > 1), key=lambda t: t[0])
    branches = (
        f"{re.escape(first)}(?={'|'.join(re.escape(token[1:]) for token in group)})"
        for first, group in groups
    )
    return re.compile("|".join(branches) or "(?!)")


def _guard(text: str, controls: re.Pattern[str]) -> str:
    return controls.sub(rf"\g<0>{GUARD}", text)


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    spelled = {key: v["content"] if isinstance(v, dict) else v for key, v in named.items()}
    return {key: value for key, value in spelled.items() if isinstance(value, str)}


def _template_source(settings: dict[str, Any]) -> str:
    source = settings.get("chat_template") or ""
    if isinstance(source, list):
        return {entry["name"]: entry["template"] for entry in source}["default"]
    return source


def read_json(path: epath.Path) -> dict[str, Any]:
    """The object in one of a model's JSON files; empty if there is no such file."""
    try:
        table = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    if not isinstance(table, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return table


def write_json(path: epath.Path, table: dict[str, Any]) -> None:
    path.write_text(json.dumps(table, indent=2) + "\n")


def load_tokenizer(folder: str | os.PathLike[str]) -> Tokenizer:
    """The tokenizer of a Hugging Face folder, or one that `Tokenizer.save` wrote."""
    path = epath.Path(folder)
    settings = read_json(path / "special_tokens_map.json") | read_json(
        path / "tokenizer_config.json"
    )
    if (path / "chat_template.jinja").exists():
        settings["chat_template"] = (path / "chat_template.jinja").read_text()
    config = read_json(path / "config.json")
    if "vocab_size" in config:
        settings["model_vocab_size"] = config["vocab_size"]
    end_ids: list[int] = []
    for table in (read_json(path / "generation_config.json"), config):
        listed = table.get("eos_token_id")
        end_ids += [listed] if isinstance(listed, int) else listed or []
    for kind in (JsonVocabulary, PieceVocabulary):
        if (path / kind.file).exists():
            try:
                vocabulary = kind((path / kind.file).read_bytes(), settings)
            except Exception as error:  # tokenizers raises nothing more specific
                raise UserError(f"{path / kind.file} is damaged: {error}") from error
            return Tokenizer(vocabulary, end_ids)
    raise UserError(f"{path} has neither tokenizer.json nor tokenizer.model. Copy the model's in.")


def train_tokenizer(texts: Iterable[str], words: int) -> Tokenizer:
    """A SentencePiece BPE of at most `words` pieces that keeps digits and line ends apart."""
    import sentencepiece

    text = "\n".join(texts)
    byte_fallback = words >= BYTE_FALLBACK_WORDS
    # With bytes to fall back on, rare characters make way for merges.
    common = Counter(text + "\n").most_common((words - 256) // 2 if byte_fallback else None)
    alphabet = sorted(character for character, _ in common)
    if len(alphabet) + 3 > words:
        raise UserError(
            f"The text has {len(alphabet)} different characters, too many for a vocabulary of "
            f"{words}. Choose a model with a larger one, such as --model small."
        )
    if not text.strip():
        raise UserError("There is no text to train a tokenizer on.")
    apart = [character for character in alphabet if character in "\n\r\t"]
    # The trainer skips long sentences, and reads "<s>" as a marker instead of as characters.
    letters = [character for character in alphabet if character not in apart]
    runs = re.findall(f"[{re.escape(''.join(letters))}]{{1,1000}}", text)
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(runs + letters),
        model_writer=model,
        model_type="bpe",
        vocab_size=words,
        hard_vocab_limit=False,
        character_coverage=1.0,
        byte_fallback=byte_fallback,
        split_digits=True,
        user_defined_symbols=apart,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    return Tokenizer(PieceVocabulary(model.getvalue(), {"prompt_suffix": "\n"}))
