"""Orbax checkpoints: named trees of arrays, and JSON notes. Only whole ones are ever seen."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
from etils import epath
from orbax.checkpoint.experimental import v1 as orbax
from orbax.checkpoint.path import step as step_paths

from reasonjax.errors import UserError

FORMAT = 1


class Checkpoints:
    """Saves in the background. The last checkpoint is deleted only once the next is whole."""

    def __init__(self, folder: epath.Path, keep_all: bool = False) -> None:
        self._folder, policies = folder, orbax.training.preservation_policies
        self._orbax = orbax.training.Checkpointer(
            folder.resolve(),  # Orbax takes no relative path
            preservation_policy=policies.PreserveAll() if keep_all else policies.LatestN(1),
            cleanup_tmp_directories=True,
        )
        self.step: int | None = self._orbax.latest.step if self._orbax.latest else None

    def save(self, step: int, trees: dict[str, Any], notes: dict[str, Any]) -> None:
        if step == self.step:
            return
        with self._explained():
            metadata = {"format": FORMAT, "notes": notes}
            self._orbax.save_checkpointables_async(
                step, trees, force=True, custom_metadata=metadata
            )
        self.step = step

    def wait(self) -> None:
        with self._explained():
            self._orbax.wait()

    def close(self) -> None:
        with self._explained():
            self._orbax.close()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as ValueError
            raise UserError(
                f"Cannot write a checkpoint in {self._folder}: {str(error).splitlines()[0][:300]}\n"
                "Any earlier checkpoint is whole. Mend that, and the same command resumes."
            ) from error


def whole_steps(folder: epath.Path) -> list[int]:
    """This only reads, so it is safe beside a running job."""
    steps = sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())
    return [step for step in steps if step_paths.is_path_finalized(folder / str(step))]


def latest_step(folder: epath.Path) -> int | None:
    return max(whole_steps(folder), default=None)


def restore(folder: epath.Path, step: int, like: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """The trees named in `like`, with its shardings, and the notes."""
    try:
        return _restore(folder.resolve() / str(step), like)
    except UserError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds
        if "RESOURCE_EXHAUSTED" in str(error):
            raise
        raise UserError(
            f"The checkpoint {folder / str(step)} is damaged or incomplete "
            f"({str(error).strip().partition(chr(10))[0][:160]}).\nCopy it again from its source. "
            "Or move it away, and repeat the command that trained it."
        ) from error


def _restore(path: epath.Path, like: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    metadata: Any = orbax.checkpointables_metadata(path).custom_metadata
    if metadata["format"] > FORMAT:
        raise UserError(f"{path} has checkpoint format {metadata['format']}. Upgrade reasonjax.")

    def describe(leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)

    return orbax.load_checkpointables(path, jax.tree.map(describe, like)), metadata["notes"]
