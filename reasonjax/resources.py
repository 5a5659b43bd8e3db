"""Files outside the library: the folders that ship beside it, and users' own scripts."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from reasonjax.errors import UserError

_PACKAGE = Path(__file__).parent


def shipped(folder: str) -> Path:
    """The folder inside an installed wheel, or at the top of a checkout."""
    installed = _PACKAGE / "shipped" / folder
    return installed if installed.is_dir() else _PACKAGE.parent / folder


def load_script(path: Path) -> ModuleType:
    """Import a recipe or a reward file. As with `python FILE`, it can import its neighbours."""
    spec = importlib.util.spec_from_file_location(f"reasonjax_script_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"There is no Python file {path}.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise UserError(f"Cannot import {path}: {type(error).__name__}: {error}") from error
    return module
