"""Safe output files: an output never replaces an input, and is written atomically."""

import os
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def writable(path: str, option: str) -> Path:
    """Return the absolute path of an output file, or refuse it now instead of failing after the run."""
    file = Path(path).absolute()
    if file.is_dir() or not file.parent.is_dir() or not os.access(file.parent, os.W_OK):
        raise ValueError(f"{option}: cannot write to {path!r}")
    return file


def spare_inputs(option: str, output: str | Path, values: Iterable[object]) -> None:
    """Raise ValueError if writing `output` would overwrite an input.

    `values` are the values of the other options. Any of them may name an input file or a model's folder.
    """
    if not os.path.isfile(output):
        return
    for value in values:
        if isinstance(value, list | tuple):
            spare_inputs(option, output, value)
        elif isinstance(value, str | Path) and os.path.exists(path := os.path.expanduser(value)):
            files = Path(path).iterdir() if os.path.isfile(f"{path}/config.json") else [Path(path)]
            if any(file.exists() and file.samefile(output) for file in files):
                raise ValueError(f"{option} would replace {str(output)!r}, which is an input")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. That file replaces `path` only if the block raises no error."""
    if path.exists() and not path.is_file():  # a pipe or a device
        yield path
        return
    path = path.resolve()
    partial = path.with_name(f".{secrets.token_hex(8)}{path.suffix}")
    try:
        mode = None
        if path.exists():
            _create_like(partial, path)
            mode = partial.stat().st_mode
            partial.chmod(mode | stat.S_IWUSR)  # the old file may be read-only
        yield partial
        if mode is not None:
            partial.chmod(mode)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _create_like(new: Path, old: Path) -> None:
    """Create an empty file with the owner and permissions of `old`.

    This comes before any write, so that the new content never has more readers than the old had.
    """
    new.touch(0o600)
    status = old.stat()
    with suppress(PermissionError):  # only root can give a file away
        os.chown(new, status.st_uid, -1)
    try:
        os.chown(new, -1, status.st_gid)
    except PermissionError:  # the new file has another group, which must not get the old group's rights
        new.chmod(status.st_mode & 0o707)
    else:
        shutil.copystat(old, new)  # the mode, and any access control list
