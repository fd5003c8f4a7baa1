"""Gradients of the oracle, taken by autograd, and the accuracy rule for them."""

from functools import partial

import torch

import oracle

DIFFERENTIABLE = ("q", "k", "v", "bias", "alibi_slopes", "sinks")
# Below this share of dO's norm, a float64 gradient is the rounding error of terms that cancel.
CANCELLED = 1e-11


def gradients(run, arguments, d_out, d_lse=None, wanted=DIFFERENTIABLE):
    """`run(**arguments)` gives (out, lse). Returns the wanted gradients, by name."""
    leaves = {
        name: arguments[name].detach().requires_grad_() for name in wanted if name in arguments
    }
    pairs = zip(run(**arguments | leaves), (d_out, d_lse), strict=True)
    used = [(x, d.to(x.dtype)) for x, d in pairs if d is not None and x.requires_grad]
    if not used:  # the oracle's LSE does not depend on v
        return {name: torch.zeros_like(leaf) for name, leaf in leaves.items()}
    results, cotangents = zip(*used, strict=True)
    found = torch.autograd.grad(results, list(leaves.values()), cotangents, materialize_grads=True)
    return dict(zip(leaves, found, strict=True))


def assert_within_rule(actual, exact, standard, operand_dtype, d_out_norm, name=""):
    """The rule's type is the coarser of the gradient's own and that of q, k and v."""
    assert (actual.shape, actual.dtype) == (exact.shape, standard.dtype), name
    if exact.norm() <= CANCELLED * d_out_norm:
        exact = torch.zeros_like(exact)
    dtype = max(actual.dtype, operand_dtype, key=lambda kind: torch.finfo(kind).eps)
    allowed = oracle.allowed_error(dtype, oracle.relative_error(standard, exact, d_out_norm))
    assert oracle.relative_error(actual, exact, d_out_norm) <= allowed, name


class Expectation:
    """What one backward call must return."""

    def __init__(self, arguments, d_out, d_lse=None, wanted=DIFFERENTIABLE, run=oracle.attention):
        self.dtype = arguments["q"].dtype
        wide = {name: arguments[name].double() for name in DIFFERENTIABLE if name in arguments}
        self.exact = gradients(run, arguments | wide, d_out, d_lse, wanted)
        self.standard = gradients(partial(run, dtype=self.dtype), arguments, d_out, d_lse, wanted)
        self.d_out_norm = (d_lse if d_out is None else d_out).double().norm().item()

    def check(self, found):
        assert found.keys() == self.exact.keys()
        for name, gradient in found.items():
            references = self.exact[name], self.standard[name]
            assert_within_rule(gradient, *references, self.dtype, self.d_out_norm, name)
