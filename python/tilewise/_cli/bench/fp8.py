"""Conversion to FP8 with one scale a head, as a caller would do it beforehand."""

import torch


def to_fp8(values: torch.Tensor, over: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    """The values in FP8, and the scales that restore them, which lack the axes `over`."""
    largest = values.abs().amax(over, keepdim=True).float()
    scale = largest.where(largest > 0, 1) / torch.finfo(torch.float8_e4m3fn).max
    return (values / scale).to(torch.float8_e4m3fn), scale.squeeze(over)
