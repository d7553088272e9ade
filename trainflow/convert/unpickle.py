"""Unpickling that imports nothing and runs nothing.

Tensors become views of the file. The other names on the allow-list become inert stand-ins, which is how DeepSpeed's
files load without DeepSpeed. Any other name ends the load.
"""

import io
import pickle
import re
from collections import OrderedDict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from trainflow.checkpoints.torchfile import Inert
from trainflow.convert.dtypes import BYTE, DTYPES, Dtype
from trainflow.convert.errors import Unconvertible, Unreadable
from trainflow.convert.tensors import View

# What trainers save beside their weights: settings, counters, RNG states and DCP's metadata.
_INERT = re.compile(
    r"""
    builtins\.(set|frozenset|bytearray|bytes|complex|range|slice|dict|list|tuple|int|float|str|bool|object|getattr)
    | builtins\.(long|unicode|xrange) | _codecs\.encode | (copyreg|copy_reg)\._reconstructor | _io\.BytesIO
    | collections\.(defaultdict|Counter|deque) | typing\.Any | argparse\.Namespace | types\.SimpleNamespace
    | datetime\.(date|datetime|timedelta|timezone) | pathlib\.(_local\.)?(Pure)?(Posix|Windows)?Path | signal\.Signals
    | numpy\.(dtype|ndarray|dtypes\.\w+DType|_?core\.multiarray\.(scalar|_reconstruct))
    | numpy\._?core\.numeric\._frombuffer | random\.Random | torch\._C\.Generator
    | numpy\.random\.(_pickle\.__\w+_ctor|bit_generator\.(__pyx_unpickle_)?SeedSequence)
    | numpy\.random\.(_mt19937\.MT19937|_pcg64\.PCG64(DXSM)?|_philox\.Philox|_sfc64\.SFC64)
    | torch\.(Tensor|device|nn\.parameter\.Parameter|serialization\._get_layout|torch_version\.TorchVersion)
    | torch\.distributed\.(checkpoint|_shard\.checkpoint)\.(metadata\.\w+|filesystem\._StorageInfo)
    | torch\.distributed\._shard\.sharded_tensor\.metadata\.(TensorProperties|MEM_FORMAT_ENCODING)
    | torch\.distributed\.checkpoint\.planner\.(SavePlan|WriteItem|WriteItemType|TensorWriteData|BytesIOWriteData)
    | deepspeed\.runtime\.(fp16\.loss_scaler\.\w+|zero\.config\.ZeroStageEnum)
    | deepspeed\.utils\.tensor_fragment\.fragment_address
    | (lightning\.\w+|lightning_fabric|pytorch_lightning)\.utilities\.(data|parsing)\.AttributeDict
    | megatron\.[\w.]*enums\.\w+ | omegaconf\.(base|dictconfig|listconfig|nodes)\.\w+
    | megatron\.core\.dist_checkpointing\.strategies\.torch\.MCore(SavePlan|Metadata)
    | olmo_core\.distributed\.checkpoint\.filesystem\._StorageInfo
    """,
    re.VERBOSE,
)


class Storage(NamedTuple):
    """Where the bytes behind some tensors are. A pickle can change any object but a tuple, so this is one."""

    path: Path
    start: int
    size: int
    dtype: Dtype


class Skipped(Inert):
    """An object of a class that the user allowed. It might wrap a tensor, so it must not pass for a setting."""


def _view(storage: Storage, offset: int, shape: Any, strides: Any, dtype: Dtype | None, flags: Any) -> View:
    dtype = dtype or storage.dtype
    if type(storage) is not Storage or type(dtype) is not Dtype:
        raise ValueError("a tensor has no storage")
    if flags:
        raise ValueError("a tensor is a conjugated or negated view")
    view = View(storage.path, storage.start + offset * dtype.size, dtype, tuple(shape), tuple(strides))
    if not all(type(number) is int and number >= 0 for number in (offset, *view.shape, *view.strides)):
        raise ValueError("a tensor's shape is not whole numbers")
    if view.numel and (offset + view.span) * dtype.size > storage.size:
        raise ValueError("a tensor is larger than its storage")
    return view


def _builders() -> dict[str, Any]:
    """Made anew for each load, since a pickle can set attributes on whatever it is handed."""
    return {
        "collections.OrderedDict": OrderedDict,
        "torch.Size": tuple,
        "torch._utils._rebuild_tensor_v2": lambda storage, offset, shape, strides, _grad, _hooks, flags=None: _view(
            storage, offset, shape, strides, None, flags
        ),
        "torch._utils._rebuild_tensor_v3": lambda storage, offset, shape, strides, _grad, _hooks, dtype, flags=None: (
            _view(storage, offset, shape, strides, dtype, flags)
        ),
        "torch._utils._rebuild_parameter": lambda data, *_: data,
        "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
        "torch._tensor._rebuild_from_type_v2": lambda rebuild, _type, arguments, _state: rebuild(*arguments),
        "torch.storage.UntypedStorage": BYTE,
        **{f"torch.{name}": dtype for dtype in DTYPES for name in (dtype.name, dtype.storage) if name},
    }


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, path: Path, skip: Collection[str], storage: Callable[[Any], Storage] | None):
        super().__init__(io.BytesIO(content))
        self._path, self._skip, self._storage, self._builders = path, skip, storage, _builders()

    def find_class(self, module: str, name: str) -> Any:
        dotted = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if dotted in self._builders:
            return self._builders[dotted]
        if _INERT.fullmatch(dotted):
            return type(name, (Inert,), {})
        if dotted in self._skip:
            return type(name, (Skipped,), {})
        if re.search(r"wrapper_subclass|DTensor|ShardedTensor|_rebuild_(q|sparse_|meta_|nested_)tensor", dotted):
            raise Unreadable(
                f"{self._path} holds tensors that are sharded, quantized, sparse or without data ({dotted}). "
                "Save a full state dict, or save with torch.distributed.checkpoint."
            )
        raise Unreadable(
            f"{self._path}: its pickle asks for {dotted}, which is not on the allow-list. Nothing was run. "
            "If that is only a setting, name it in convert.skip_classes (--skip-class) and it is passed over unrun."
        )

    def persistent_load(self, pid: Any) -> Storage:
        if not self._storage:
            raise ValueError("it refers to tensor data")
        return self._storage(pid)


def unpickle(
    content: bytes, path: Path, skip: Collection[str] = (), storage: Callable[[Any], Storage] | None = None
) -> Any:
    try:
        return _Unpickler(content, path, skip, storage).load()
    except (Unconvertible, OSError):
        raise
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise Unconvertible(f"{path} is damaged: {error or type(error).__name__}.") from None
