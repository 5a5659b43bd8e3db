"""Records from TensorFlow Datasets and Hugging Face data sets, by split."""

from collections.abc import Iterator, Mapping
from typing import Any

from reasonjax.data.records import MAX_LINES, Record, plain, require_small
from reasonjax.errors import UserError

type Splits = dict[str, Iterator[Record]]


def read_tfds(name: str) -> Splits:
    """`name` is as TFDS spells it: gsm8k, or NAME/CONFIG:VERSION."""
    import tensorflow_datasets as tfds

    # These register their data sets, gsm8k among them, only when imported by name.
    import tensorflow_datasets.question_answering
    import tensorflow_datasets.text
    from tensorflow_datasets.core.download import downloader

    downloader.MAX_RETRIES = 3  # its own ten take over three minutes to find that it is offline
    try:
        # TFRecord, the default format, needs TensorFlow. GCS is asked for nothing.
        builder = tfds.builder(name, file_format="array_record", try_gcs=False)
        download = tfds.download.DownloadConfig(try_download_gcs=False)
        builder.download_and_prepare(download_config=download)
        splits = builder.as_data_source()
    except Exception as error:  # a data set is code, and fails in its own ways
        raise _unavailable(f"tfds:{name}", error) from error
    return _records(f"tfds:{name}", splits)


def read_hugging_face(name: str) -> Splits:
    """`name` is an id or a folder, then optionally a configuration: openai/gsm8k:main."""
    try:
        import datasets
    except ImportError:
        raise UserError("hf: data needs an extra: pip install 'reasonjax[hf]'.") from None

    path, _, configuration = name.partition(":")
    if not path:
        raise UserError("Name a data set after hf:, as in hf:openai/gsm8k:main.")
    try:
        splits = datasets.load_dataset(path, configuration or None)
    except Exception as error:
        raise _unavailable(f"hf:{name}", error) from error
    return _records(f"hf:{name}", splits)


def _records(name: str, splits: Mapping[Any, Any]) -> Splits:
    def read(split: str, rows: Any) -> Iterator[Record]:
        require_small(f"{name}, {split}", len(rows), MAX_LINES, "rows")
        for number, row in enumerate(rows, 1):
            yield Record(plain(row), f"{name}, {split} row {number}")

    return {str(split): read(str(split), rows) for split, rows in splits.items()}


def _unavailable(name: str, error: Exception) -> UserError:
    # Python's class, or that of the same name in requests, which does not derive from it.
    if any(kind.__name__ == "ConnectionError" for kind in type(error).__mro__):
        return UserError(
            f"Cannot download {name}: its server is out of reach, and no copy is cached.\n"
            "Check the network and any proxy (for hf:, also HF_HUB_OFFLINE), or give the data "
            "as a file."
        )
    # TFDS lists its whole catalogue in the message for an unknown name.
    cause = " ".join(str(error).partition("Available datasets")[0].split())[:500]
    return UserError(f"Cannot load {name}: {cause}\nCheck the name, or give the data as a file.")
