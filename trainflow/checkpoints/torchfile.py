"""What can be learnt about a `torch.save` file without torch, and without running its pickle."""

import io
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class Inert:
    """Stands in for a class or function that a pickle names. It keeps what it is given and does nothing."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> "Inert":
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def _discard(self, *_: Any) -> None:
        pass

    # Pickle fills subclasses of dict, list and set through these.
    __setitem__ = append = extend = add = __call__ = _discard


class _Peeker(pickle.Unpickler):
    """Its allow-list is empty: no name is ever imported."""

    def find_class(self, module: str, name: str) -> type:
        return type(name, (_Dict if name == "OrderedDict" else Inert,), {})

    def persistent_load(self, pid: Any) -> None:
        return None


class _Dict(dict[Any, Any]):
    pass


def is_whole(path: Path) -> bool:
    """Whether `torch.save` finished the file. It writes a zip, whose directory comes last."""
    try:
        with zipfile.ZipFile(path):
            return True
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return False


def is_cut_short(path: Path) -> bool:
    """Whether a file is empty or an unfinished zip. Files in other formats get the benefit of the doubt."""
    with path.open("rb") as file:
        return b"PK\x03\x04".startswith(file.read(4)) and not is_whole(path)


def peek(path: Path, *keys: str) -> int | None:
    """The integer under these nested keys or attributes of a saved object, if there is one."""
    return value if type(value := look_up(path, *keys)) is int else None


def look_up(path: Path, *keys: str) -> object:
    """What is under these keys in a torch file, or in a bare pickle."""
    try:
        value = _load(path)
    except OSError:
        raise
    except Exception:  # A damaged pickle can raise almost anything.
        return None
    for key in keys:
        value = fields_of(value).get(key)
    return value


def fields_of(value: object) -> Mapping[object, object]:
    """The items of a saved dict, or the attributes of a saved object."""
    value = value.state if isinstance(value, Inert) else value
    return value if isinstance(value, dict) else {}


def _load(path: Path) -> object:
    if not is_whole(path):
        with path.open("rb") as file:
            return _Peeker(file).load()
    with zipfile.ZipFile(path) as archive:
        member = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        return _Peeker(io.BytesIO(archive.read(member))).load()
