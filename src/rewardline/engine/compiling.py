"""`torch.compile` for functions whose batch changes size on every call."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


def compiled(function: Callable[..., Any], enabled: bool) -> Callable[..., Any]:
    if not enabled:
        return function
    result = _compile(function)
    # Set at every call, because newer versions of torch keep these per thread.
    torch._dynamo.config.recompile_limit = 32
    # Sizes that happen to be equal in the first batch need not be equal in the next.
    torch.fx.experimental._config.use_duck_shape = False
    return result


@functools.cache
def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    # The default folder is under /tmp, which a reboot empties. Torch sets the variable itself when first asked.
    if Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", "torchinductor_")).name.startswith("torchinductor_"):
        cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache / "rewardline" / "compiled")
    return torch.compile(function)


def varying(tensor: torch.Tensor, *dims: int) -> torch.Tensor:
    """Have one compiled graph serve every size of these dimensions."""
    torch._dynamo.maybe_mark_dynamic(tensor, list(dims))
    return tensor
