"""What this machine does fast, and how much room it has."""

import ctypes
import functools
import gc
import os
import platform
import shutil
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from rewardline.engine import nvidia

GIB = 2**30


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    compile: bool = False
    memory_limit: int | None = None

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def name(self) -> str:
        return f"{self.device} ({torch.cuda.get_device_name(self.device)})" if self.is_gpu else "cpu"

    @property
    def precision(self) -> str:
        return "bf16" if self.dtype == torch.bfloat16 else "fp32"

    def free_bytes(self) -> int:
        """Memory that this process may still take."""
        if self.is_gpu:
            gc.collect()  # an earlier trainer of this process keeps its model and cache until then
            unclaimed, total = torch.cuda.mem_get_info(self.device)
            used = torch.cuda.memory_allocated(self.device)
            free = unclaimed + torch.cuda.memory_reserved(self.device) - used
            free = min(free, int(total * torch.cuda.get_per_process_memory_fraction(self.device)) - used)
        else:
            used = psutil.Process().memory_info().rss
            free = min(psutil.virtual_memory().available, _container_limit() - used)
            free //= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return max(0, free if self.memory_limit is None else min(free, self.memory_limit - used))


def detect(
    device: str = "auto", precision: str = "auto", compile: bool = False, memory_gb: float | None = None
) -> Hardware:
    limit = None if memory_gb is None else int(memory_gb * GIB)
    chosen = None if device == "cpu" else nvidia.take_gpu(required=device == "cuda")
    if chosen is not None:
        fast_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        if limit:
            torch.cuda.set_per_process_memory_fraction(min(1.0, limit / torch.cuda.mem_get_info(chosen)[1]), chosen)
    else:
        chosen = torch.device("cpu")
        fast_bf16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        _keep_freed_memory()
    dtype = torch.bfloat16 if precision == "bf16" or (precision == "auto" and fast_bf16) else torch.float32
    return Hardware(chosen, dtype, compile, limit)


def has_compiler() -> bool:
    return shutil.which(os.environ.get("CXX", "g++")) is not None


def _container_limit() -> int:
    """A container sees the host's free memory, but is killed at its own limit."""
    path = Path("/sys/fs/cgroup/memory.max")
    limit = path.read_text().strip() if path.exists() else "max"
    return psutil.virtual_memory().total if limit == "max" else int(limit)


@functools.cache
def _keep_freed_memory() -> None:
    """By default glibc returns each large tensor to the kernel, and the next one faults in page by page."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(mmap_threshold, 2**28)
        libc.mallopt(trim_threshold, 2**31 - 1)
