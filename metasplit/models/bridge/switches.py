"""PyTorch's global switches that are set while a module runs with a task's weights."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import checkpoint


class _Switches:
    """Switches of the whole process. The first thread to come sets them, and the last to leave puts them back."""

    def __init__(self, setting: Callable[[contextlib.ExitStack], None]) -> None:
        self._setting, self._stack, self._lock, self._users = setting, contextlib.ExitStack(), threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._setting(self._stack)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stack.close()


def _set(stack: contextlib.ExitStack, owner: Any, name: str, value: Any) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _set_plain_attention(stack: contextlib.ExitStack) -> None:
    stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    torch.backends.mha.set_fastpath_enabled(False)
    stack.enter_context(sdpa_kernel(SDPBackend.MATH))


def _set_plain_calls(stack: contextlib.ExitStack) -> None:
    def keep_activations(*_: Any, **__: Any) -> Iterator[None]:
        yield

    # PyTorch has no switch for checkpointing. If these names change, the bridge's check refuses the layer.
    _set(stack, checkpoint, "CheckpointFunction", SimpleNamespace(apply=lambda function, _, *args: function(*args)))
    for name in ("_checkpoint_without_reentrant_generator", "_checkpoint_without_reentrant_generator_impl"):
        if hasattr(checkpoint, name):
            _set(stack, checkpoint, name, keep_activations)
    if "torch._dynamo" in sys.modules:  # slow to import, and without it nothing is compiled
        stack.enter_context(torch.compiler.set_stance("force_eager"))


PLAIN_ATTENTION = _Switches(_set_plain_attention)
"""The fused attention kernels have no second derivative and no rule for `vmap`."""

PLAIN_CALLS = _Switches(_set_plain_calls)
"""A checkpoint would run again with the module's own weights, and compiled code has no second derivative."""

# Not `cudnn.flags`, which reads the older TF32 setting and so raises once a program has used `fp32_precision`.
WITHOUT_CUDNN = _Switches(lambda stack: _set(stack, torch.backends.cudnn, "enabled", False))
"""cuDNN's recurrent layers have no second derivative."""
