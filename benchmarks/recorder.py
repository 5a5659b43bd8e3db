"""Collects a runner's timings in the result format of workloads.py. Standard library only."""

import importlib.metadata
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any


class Recorder:
    def __init__(self) -> None:
        self.steps: list[dict[str, Any]] = []
        self.parts: dict[str, float] = {}
        self.lengths: list[int] = []

    def timed(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, with its time added to this step's `part`. It must wait for its results."""

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            self.parts[part] = self.parts.get(part, 0.0) + time.perf_counter() - start
            return result

        return wrapper

    def end_step(self, loss: float) -> None:
        step = {"end": time.time(), "loss": loss, "parts": self.parts, "lengths": self.lengths}
        self.steps.append(step)
        self.parts, self.lengths = {}, []

    def write(self, path: str, setting: str, packages: Sequence[str]) -> None:
        versions = {name: importlib.metadata.version(name) for name in packages}
        result = {"versions": versions, "setting": setting, "steps": self.steps}
        Path(path).write_text(json.dumps(result))
