"""Finding a model by name, and downloading no more of it than is needed."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etils import epath

from reasonjax.errors import UserError, unknown
from reasonjax.hub.architecture import differences, spec_from_config
from reasonjax.hub.cards import card_names, read_card
from reasonjax.nn.spec import ModelSpec
from reasonjax.text.tokenizer import FILES, Tokenizer, load_tokenizer, read_json

if TYPE_CHECKING:
    import numpy as np
    from jax.sharding import Mesh

    from reasonjax.hub.heads import Description

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass
class Source:
    """An architecture, and the Hugging Face id or folder that holds the rest of the model."""

    spec: ModelSpec
    origin: str | None
    _folder: Path | None = None  # the origin's small files, once they are on this machine

    @property
    def from_scratch(self) -> bool:
        return self.origin is None

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._fetch()[1])

    def weights(self, mesh: "Mesh", matrix_dtype: str = "float32") -> dict[str, Any]:
        """`Params.weights` sharded on `mesh`: matrices in `matrix_dtype`, the rest in float32."""
        from reasonjax.hub.weights import read_weights

        return read_weights(self._weight_files(), self.spec, mesh, matrix_dtype)

    def role(self) -> str:
        return "policy" if self.from_scratch else self._description().role

    def heads(self) -> "dict[str, np.ndarray]":
        from reasonjax.hub.heads import OTHER_HEADS, read_heads

        if self.from_scratch or not (description := self._description()).heads:
            return {}
        origin, folder = self._fetch()
        if not (folder / OTHER_HEADS).exists() and not Path(origin).is_dir():
            _download(origin, [OTHER_HEADS], revision=folder.name)
        files = [*self._weight_files(), *folder.glob(OTHER_HEADS)]
        return read_heads(files, description, self.spec.width)

    def _description(self) -> "Description":
        from reasonjax.hub.heads import read_description

        return read_description(read_json(epath.Path(self._fetch()[1] / "config.json")))

    def _weight_files(self) -> list[Path]:
        origin, folder = self._fetch()
        index = read_json(epath.Path(folder / INDEX)).get("weight_map")
        names = (
            sorted(set(index.values())) if index and not (folder / SINGLE).exists() else [SINGLE]
        )
        if not all((folder / name).exists() for name in names) and not Path(origin).is_dir():
            _download(origin, names, revision=folder.name)  # a snapshot is named for its commit
        if not index and not (folder / SINGLE).exists():
            raise UserError(
                f"{origin} has no {SINGLE}. Weights in .bin files are pickles, which can run code, "
                "so they are not read: save the model again with transformers' save_pretrained."
            )
        return [folder / name for name in names]

    def _fetch(self) -> tuple[str, Path]:
        if self.origin is None:
            raise UserError("This model card has no weights or tokenizer. Train it first.")
        if self._folder is None:
            folder = _small_files(self.origin)
            # A card may shorten the context, which changes nothing that the model computes.
            changed = set(differences(self.spec, _read_spec(self.origin, folder))) - {"context"}
            if changed:
                raise UserError(
                    f"The card differs from {self.origin} in {', '.join(sorted(changed))}. "
                    f"Correct the card, or use --model {self.origin}."
                )
            self._folder = folder
        return self.origin, self._folder


def locate(name: str | os.PathLike[str]) -> Source:
    """The model behind a card's name, a card's file, a folder or a Hugging Face id."""
    name = os.path.expanduser(name)  # noqa: PTH111 (Path would drop the "./" of a folder)
    if name in card_names() or name.endswith(".toml"):
        card = read_card(name)
        return Source(card.spec, card.source)
    folder = _small_files(name)
    return Source(_read_spec(name, folder), name, folder)


def _read_spec(name: str, folder: Path) -> ModelSpec:
    if not (folder / "config.json").exists():
        raise UserError(f"{name} has no config.json, so it is not a whole Hugging Face model.")
    config = read_json(epath.Path(folder / "config.json"))
    try:
        return spec_from_config(config)
    except UserError as error:
        raise UserError(f"Cannot use the config.json of {name}. {error}") from error


def _small_files(name: str) -> Path:
    if name and Path(name).is_dir():
        return Path(name)
    if _HUB_ID.fullmatch(name):
        from huggingface_hub.utils import disable_progress_bars

        with disable_progress_bars():
            return _download(name, [*FILES, INDEX])
    if "://" in name:
        raise UserError(f"{name} is not a run. Copy a Hugging Face folder to local disk first.")
    if "/" in name:
        raise UserError(f"There is no folder {name}.")
    raise unknown("model", name, card_names())


def _download(name: str, files: list[str], revision: str | None = None) -> Path:
    """Bring those of `files` that exist into the Hugging Face cache, and return their folder."""
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=files, revision=revision))
    except errors.GatedRepoError as error:
        raise UserError(
            f"{name} is gated. Accept its licence at https://huggingface.co/{name}, "
            "then set HF_TOKEN or run `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UserError(
            f"{name} is neither a folder nor a model on Hugging Face. Check the spelling; "
            "a private model needs HF_TOKEN."
        ) from error
    except Exception as error:  # its HTTP client's errors share no base class with its own
        raise UserError(
            f"{name} is not a folder, and cannot be downloaded from Hugging Face. Check the name, "
            f"the network and HF_HUB_OFFLINE.\n{error!s:.300}"
        ) from error
