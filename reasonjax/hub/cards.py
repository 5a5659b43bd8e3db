"""A model card is a TOML file: an architecture, and where its weights and tokenizer come from."""

import tomllib
from dataclasses import dataclass, replace
from pathlib import Path

from reasonjax.config import from_table
from reasonjax.errors import UserError, unknown
from reasonjax.hub.architecture import check_spec
from reasonjax.nn.spec import ModelSpec
from reasonjax.resources import shipped


@dataclass(frozen=True)
class Card:
    spec: ModelSpec
    source: str | None = None  # a Hugging Face id or folder; without one, training starts afresh


def card_names() -> list[str]:
    return sorted(file.stem for file in shipped("models").glob("*.toml"))


def read_card(name: str) -> Card:
    """A card, given by its path or by its name in models/."""
    path = Path(name)
    if path.suffix != ".toml":
        if name not in card_names():
            raise unknown("model", name, card_names())
        path = shipped("models") / f"{name}.toml"
    try:
        card = from_table(Card, tomllib.loads(path.read_text(encoding="utf-8-sig")))
        check_spec(card.spec)
    except (OSError, ValueError, TypeError) as error:  # TypeError: a size is missing
        raise UserError(f"Cannot use the model card {path}: {error}") from error
    if card.source and (path.parent / card.source).is_dir():
        return replace(card, source=str(path.parent / card.source))
    return card
