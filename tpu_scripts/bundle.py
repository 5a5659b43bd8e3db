"""What the hosts are sent: an archive of code, and a file of settings."""

import importlib.metadata
import io
import json
import os
import shlex
import subprocess
import tarfile
from fnmatch import fnmatch
from pathlib import Path

from job import Job, Refused, say

SCRIPTS = Path(__file__).resolve().parent
LIMIT_BYTES = 2**30
SECRET_NAMES = (
    *(".env", ".env.*", "*.env", ".envrc", ".netrc", ".pypirc", ".git-credentials"),
    *(".ssh", ".aws", "id_rsa*", "id_ecdsa*", "id_ed25519*", "*.pem", "*.key", "*.p12"),
    *("*credentials*.json", "secrets", "secrets.*"),
)


def git(folder: Path, *arguments: str) -> str:
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=True)
    except (FileNotFoundError, subprocess.CalledProcessError):
        raise Refused(
            f"git chooses the files to send, and it cannot list {folder}.\n"
            "Launch from inside a git repository; `git init` is enough."
        ) from None
    return os.fsdecode(done.stdout).removesuffix("\n")


def working_files(top: Path) -> list[Path]:
    """The files that git tracks or would offer to add, as they are now."""
    names = git(top, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    files = []
    for path in (top / name for name in sorted(set(names)) if name):
        if path.is_symlink() or path.is_file():
            files.append(path)
        elif (path / ".git").exists():  # a submodule
            files += working_files(path)
    return files


def is_secret(file: Path, top: Path) -> bool:
    parts = file.relative_to(top).parts
    if any(fnmatch(part, pattern) for part in parts for pattern in SECRET_NAMES):
        return True
    # A service account's key is a small JSON file that may have any name.
    small_json = file.suffix == ".json" and file.is_file() and file.stat().st_size < 10_000
    return small_json and b'"private_key"' in file.read_bytes()


def shareable(top: Path) -> list[Path]:
    files = []
    for file in working_files(top):
        if is_secret(file, top):
            say(f"Not sending {file}, which looks like a secret.")
        else:
            files.append(file)
    sizes = {file: file.lstat().st_size for file in files}
    if sum(sizes.values()) > LIMIT_BYTES:
        raise Refused(
            f"{top} holds more than 1 GiB; its largest file is {max(sizes, key=sizes.__getitem__)}."
            "\nAdd large files to .gitignore. The hosts can download hf: and tfds: data."
        )
    return files


def require_sent(job: Job, files: list[Path]) -> None:
    """Catch now, rather than on a paid slice, an argument that names a file left behind."""
    for argument in job.arguments:
        name = argument.split("=", 1)[-1].split(":")[0]  # also --data=FILE and FILE.py:NAME
        if os.path.isfile(name):  # noqa: PTH113 (Path.is_file raises on a long prompt)
            path = Path(os.path.normpath(Path.cwd() / name))
            if Path(name).is_absolute() or path not in files:
                raise Refused(
                    f"The hosts would not find {name}.\nGive a relative path to a file in this "
                    "repository that git does not ignore."
                )


def add_library(archive: tarfile.TarFile, top: Path, files: list[Path]) -> None:
    """The reasonjax that these scripts came with, as a project that can be installed."""
    if SCRIPTS.parent.name != "shipped":
        checkout = SCRIPTS.parent
        for file in files if checkout == top else shareable(checkout):
            archive.add(file, f"library/{file.relative_to(checkout)}")
        return
    package = SCRIPTS.parents[1]  # inside an installed wheel, which has no pyproject.toml
    [installed] = importlib.metadata.distributions(name="reasonjax", path=[str(package.parent)])
    needs = [need for need in installed.requires or [] if "extra ==" not in need]
    project = f"""
        [project]
        name = "reasonjax"
        version = "{installed.version}"
        dependencies = {json.dumps(needs)}
        scripts.reasonjax = "reasonjax.cli:main"
        [build-system]
        requires = ["hatchling"]
        build-backend = "hatchling.build"
    """.encode()
    entry = tarfile.TarInfo("library/pyproject.toml")
    entry.size = len(project)
    archive.addfile(entry, io.BytesIO(project))
    archive.add(SCRIPTS.parent / "constraints.txt", "library/constraints.txt")
    archive.add(
        package,
        "library/reasonjax",
        filter=lambda entry: None if entry.name.endswith("__pycache__") else entry,
    )


def pack(job: Job, destination: Path) -> None:
    """Archive the library, and as project/ the repository that holds the current folder."""
    top = Path(git(Path.cwd(), "rev-parse", "--show-toplevel"))
    files = shareable(top)
    require_sent(job, files)
    draft = destination.with_suffix(".draft")
    with tarfile.open(draft, "w:gz", compresslevel=3) as archive:
        add_library(archive, top, files)
        for file in files:
            archive.add(file, f"project/{file.relative_to(top)}")
    draft.replace(destination)


def settings(job: Job) -> bytes:
    """A file for host.sh to source. Arguments and tokens travel in it, quoted once, and so
    pass through neither gcloud's command line nor the remote shell's."""
    environment = {}
    if job.out and job.in_bucket:  # beside the run, so that it outlives the slice
        beside = job.out.rstrip("/").rsplit("/", 1)[0]
        environment["JAX_COMPILATION_CACHE_DIR"] = f"{beside}/jax-cache"
    if job.blocks:
        environment["REASONJAX_BLOCKS"] = job.blocks
    environment |= job.environment()
    exports = [f"{name}={value}" for name, value in environment.items()]
    return os.fsencode(
        f"job_folder={shlex.quote(job.folder)}\n"
        f"job_arguments=({shlex.join(job.arguments)})\n"
        f"job_packages=({shlex.join(job.packages)})\n"
        + "".join(f"export {shlex.quote(export)}\n" for export in exports)
    )
