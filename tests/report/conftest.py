import json

import pytest
import tomli_w


@pytest.fixture
def make_run(tmp_path):
    """Writes a made-up run folder. Without `results`, the run is unfinished."""

    def make(name="run", *, settings=None, metrics=(), samples=(), results=None):
        folder = tmp_path / name
        folder.mkdir(parents=True)
        config = {"format": 1, "recipe": "grpo", "settings": settings or {}, "versions": {}}
        (folder / "config.toml").write_text(tomli_w.dumps(config))
        sample = {"step": 1, "source": "train", "prompt": "1+1", "completion": "2", "answer": "2"}
        sample |= {"stop_reason": "end", "tokens": 2, "category": "correct"}
        for file, records in (("metrics", metrics), ("samples", (sample | one for one in samples))):
            lines = "".join(json.dumps(record) + "\n" for record in records)
            (folder / f"{file}.jsonl").write_text(lines)
        if results is not None:
            (folder / "summary.json").write_text(json.dumps({"format": 1, "results": results}))
        return folder

    return make
