"""Tells the GPU's errors from those of a model, which PyTorch raises as the same type."""

import torch

# cuDNN reports that no engine's workspace fitted as having found no engine.
LACK_OF_MEMORY = (
    *("unable to find an engine", "_ALLOC_FAILED", "_DEVICE_ALLOCATION_FAILED"),
    *("CUDA error: out of memory", "[CUDA]: out of memory"),
)
FORBIDDEN_WAIT = "called a synchronizing CUDA operation"  # which we provoke before capturing a graph


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in LACK_OF_MEMORY)


def reraise_if_of_the_device(error: Exception) -> None:
    """For code that would otherwise blame the model. The executor deals with these."""
    if is_out_of_memory(error) or FORBIDDEN_WAIT in str(error):
        raise error
