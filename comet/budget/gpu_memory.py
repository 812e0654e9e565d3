"""What `budget="auto"` comes to: the room that a GPU has for saved tensors in the step that begins."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor, nn

NO_GPU = 'budget="auto" needs a model on a GPU. On a CPU, give a size, such as budget="6GiB".'

_USABLE = 0.9  # of the memory that no tensor has, since the allocator's blocks do not pack perfectly
_STATE_BYTES = 12  # for each trained value: Adam's two moments and a float32 master copy


class GpuMemory(NamedTuple):
    """In bytes, as torch.cuda gives them."""

    free: int
    allowed: int  # to this process
    reserved: int
    allocated: int

    @classmethod
    def of(cls, device: torch.device) -> "GpuMemory":
        cuda = torch.cuda
        free, total = cuda.mem_get_info(device)
        allowed = int(total * cuda.get_per_process_memory_fraction(device))
        return cls(free, allowed, cuda.memory_reserved(device), cuda.memory_allocated(device))


def still_to_come(parameters: list[Tensor], has_stepped: bool) -> int:
    """The gradients that backward will allocate, and the state that the optimizer's first step will."""
    total = 0
    for parameter in parameters:
        if parameter.requires_grad and not nn.parameter.is_lazy(parameter):
            local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
            if parameter.grad is None:
                total += local.nbytes
            if not has_stepped:
                total += _STATE_BYTES * local.numel()
    return total


def room_on(gpu: GpuMemory, held: int, to_come: int, backward: float | None) -> int:
    """`held` is what saved tensors have already. Until `backward`'s own buffers are known, they get half."""
    unused = min(gpu.free + gpu.reserved, gpu.allowed) - gpu.allocated
    room = _USABLE * unused + held - to_come
    return max(0, int(room / 2 if backward is None else room - backward))


def room_for(model: nn.Module, held: int, has_stepped: bool, backward: float | None) -> int:
    """A model that is spread over several GPUs gets the room of the fullest."""
    by_device: dict[torch.device, list[Tensor]] = defaultdict(list)
    for parameter in model.parameters():
        if parameter.is_cuda:
            by_device[parameter.device].append(parameter)
    if not by_device:
        raise ValueError(NO_GPU)
    with torch.no_grad():
        return min(
            room_on(GpuMemory.of(device), held, still_to_come(parameters, has_stepped), backward)
            for device, parameters in by_device.items()
        )
