"""Which calls are left to PyTorch. A traced call cannot be tried first, so all is decided here."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from tilewise._core import WIDEST_HEAD
from tilewise._torch_autograd import is_transformed

WANTS_WEIGHTS = "nn.MultiheadAttention is to return its weights; pass need_weights=False"

_PLAIN_TYPES = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)
_GPU_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_CPU_DTYPES = (*_GPU_DTYPES, torch.float64)
_OLDEST_GPU = (8, 0)


def reason_to_decline(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> str | None:
    for tensor in (q, k, v) if mask is None else (q, k, v, mask):
        if type(tensor) not in _PLAIN_TYPES:
            return f"a tensor is a {type(tensor).__name__}"
        if tensor.is_nested or tensor.layout is not torch.strided:
            return "a tensor is nested or sparse"
        if tensor.device != q.device:
            return "the tensors are on different devices"
    if not (q.is_cpu or (q.is_cuda and _is_supported_gpu(q.device))):
        return f"the device {q.device} is not supported"
    if not q.dtype == k.dtype == v.dtype:
        return "query, key and value have different types"
    if q.dtype not in (_GPU_DTYPES if q.is_cuda else _CPU_DTYPES):
        return f"{q.dtype} is not supported on {q.device.type}"
    if not all(x.ndim > 1 and 0 < x.shape[-1] <= WIDEST_HEAD for x in (q, v)):
        return f"a head dimension is not from 1 to {WIDEST_HEAD}"
    # Both are how programs ask for higher derivatives, which only PyTorch's plain form has.
    if is_transformed():
        return "torch.func or forward-mode differentiation is at work"
    if not _allows_fused_kernels():
        return "sdpa_kernel allows only the MATH back end"
    return None


def _is_supported_gpu(device: torch.device) -> bool:
    return torch.version.hip is None and torch.cuda.get_device_capability(device) >= _OLDEST_GPU


def _allows_fused_kernels() -> bool:
    return (
        torch._C._get_flash_sdp_enabled()
        or torch._C._get_mem_efficient_sdp_enabled()
        or torch._C._get_cudnn_sdp_enabled()
    )
