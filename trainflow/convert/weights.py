"""Write weights in the Hugging Face layout, and check them on the way."""

import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from trainflow.convert import safetensors, torchzip
from trainflow.convert.dtypes import Bits, is_finite
from trainflow.convert.errors import ExportRejected
from trainflow.convert.tensors import Tensor

Progress = Callable[[int, int], None]
"""Is told the bytes done and the bytes in all."""

# Enough to hide a shared file system's latency, and few enough for a login node.
_THREADS = 4


class WeightStream:
    """One pass over a model's tensors."""

    def __init__(self, tensors: Mapping[str, Tensor], check_finite: bool, progress: Progress | None = None) -> None:
        self._tensors, self._check_finite, self._progress = tensors, check_finite, progress
        self._done, self._total = 0, sum(tensor.nbytes for tensor in tensors.values())
        self._lock, self._stopped = threading.Lock(), False

    def check(self) -> None:
        """Read without writing."""
        if self._check_finite:
            self._in_parallel(partial(self._drain, name) for name in self._tensors)

    def write(self, folder: Path, name: str, max_shard_size: int) -> None:
        """Write `model.safetensors` or `pytorch_model.bin`, as numbered parts with an index if it is too large."""
        shards = self._shards(max_shard_size)
        stem, suffix = name.split(".")
        parts = [f"{stem}-{number + 1:05}-of-{len(shards):05}.{suffix}" for number in range(len(shards))]
        files = dict(zip(parts if len(shards) > 1 else [name], shards, strict=True))
        jobs: list[Callable[[], None]] = []
        for file, shard in files.items():
            if suffix == "bin":
                jobs.append(partial(torchzip.save, folder / file, shard, self._blocks))
            else:
                header, starts = safetensors.lay_out(shard)
                (folder / file).write_bytes(header)
                jobs += [partial(self._write_at, folder / file, start, tensor) for tensor, start in starts.items()]
        self._in_parallel(jobs)
        if len(shards) > 1:
            weight_map = {tensor: file for file, shard in files.items() for tensor in shard}
            index = {"metadata": {"total_size": self._total}, "weight_map": weight_map}
            (folder / f"{name}.index.json").write_text(json.dumps(index, indent=2) + "\n")

    def _shards(self, max_size: int) -> list[dict[str, Tensor]]:
        shards: list[dict[str, Tensor]] = [{}]
        size = 0
        # By name, so that the same weights give the same bytes however many ranks saved them.
        for name, tensor in sorted(self._tensors.items()):
            if shards[-1] and size + tensor.nbytes > max_size:
                shards.append({})
                size = 0
            shards[-1][name] = tensor
            size += tensor.nbytes
        return shards

    def _write_at(self, file: Path, start: int, name: str) -> None:
        with file.open("r+b") as output:
            output.seek(start)
            for block in self._blocks(name):
                output.write(block.data)

    def _drain(self, name: str) -> None:
        for _ in self._blocks(name):
            pass

    def _blocks(self, name: str) -> Iterator[Bits]:
        tensor = self._tensors[name]
        for block in tensor.blocks():
            if self._stopped:
                return
            if self._check_finite and not is_finite(block, tensor.dtype):
                overflow = " (or a value too large for float16)" * (
                    tensor.dtype.name == "float16" != tensor.stored.name
                )
                raise ExportRejected(
                    f"{name} holds NaN or infinity{overflow}, so no export was made. "
                    "If that is meant, set convert.check_finite to false (--no-check-finite)."
                )
            yield block
            if self._progress:
                with self._lock:
                    self._done += block.nbytes
                    self._progress(self._done, self._total)

    def _in_parallel(self, jobs: Iterable[Callable[[], None]]) -> None:
        pool = ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1))
        try:
            for future in [pool.submit(job) for job in jobs]:
                future.result()
        except BaseException:
            self._stopped = True  # Ctrl-C should not wait for the end of a large tensor.
            raise
        finally:
            pool.shutdown(cancel_futures=True)
