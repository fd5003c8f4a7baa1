"""Gradients through every interface, and the derivatives that are refused."""

import gc
import weakref
from itertools import pairwise

import pytest
import torch
from torch.autograd import forward_ad

import gradient_oracle
import oracle
import tilewise
from inputs import Maker
from interfaces import WAYS_IN
from tilewise import _core
from training import assert_same_bits, gradients, named, random_d_lse, random_d_out

cpu = Maker("cpu", torch.float64)


def leaves(tensors):
    return [tensor.requires_grad_() for tensor in tensors]


@WAYS_IN
def test_every_interface_has_gradients(make, run):
    arguments = named(make.qkv(70, 70, heads=2))
    d_out = random_d_out(make, arguments)
    found = gradient_oracle.gradients(lambda q, k, v: (run(q, k, v), None), arguments, d_out)
    gradient_oracle.Expectation(arguments, d_out).check(found)
    with torch.no_grad():
        assert not run(*leaves(arguments.values())).requires_grad


@pytest.mark.parametrize("loss", ["out", "lse", "both"])
def test_gradients_through_merge_are_those_of_the_whole(make, loss):
    def in_parts(q, k, v):
        cuts = pairwise([0, 0, 90, 256])
        return tilewise.merge(
            *(tilewise.attention(q, k[:, a:b], v[:, a:b], return_lse=True) for a, b in cuts)
        )

    arguments = named(make.qkv(33, 256, batch=2, heads=3))
    d_out = None if loss == "lse" else random_d_out(make, arguments)
    d_lse = None if loss == "out" else random_d_lse(make, arguments)
    found = gradient_oracle.gradients(in_parts, arguments, d_out, d_lse)
    gradient_oracle.Expectation(arguments, d_out, d_lse).check(found)


def test_a_merged_row_that_saw_nothing_has_no_gradient_whatever_it_holds(make):
    out, lse = make.normal(2, 5, 3, 37), make.normal(2, 3, 5, dtype=torch.float32)
    tensors = leaves([torch.full_like(out, torch.nan), torch.full_like(lse, -torch.inf), out])
    merged, _ = tilewise.merge(tensors[:2], (out, lse))
    *of_nothing, d_out = torch.autograd.grad(merged.sum(), tensors)
    assert not any(gradient.any() for gradient in of_nothing)
    assert (d_out == 1).all()


@pytest.mark.parametrize("name", gradient_oracle.DIFFERENTIABLE)
def test_only_what_is_asked_for_is_computed(monkeypatch, name):
    given, backward = [], _core.attention_backward
    monkeypatch.setattr(
        _core, "attention_backward", lambda *call: given.append(call[5]) or backward(*call)
    )
    extras = {"bias": cpu.normal(4, 4), "alibi_slopes": cpu.normal(1), "sinks": cpu.normal(1)}
    arguments = named(cpu.qkv(4, 4), **extras)
    gradients(arguments, random_d_out(cpu, arguments), wanted=[name])
    present = {field for field, tensor in given[0]._asdict().items() if torch.is_tensor(tensor)}
    assert present == {"d_out", f"d{name}" if name in "qkv" else f"d_{name}"}


def test_what_is_saved_is_linear_in_the_length():
    def saved_elements(length):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.numel()), lambda _: None
        ):
            tilewise.attention(*leaves(cpu.qkv(length, length)), dropout=0.1)
        return sum(sizes)

    assert saved_elements(200) == 200 * (4 * 64 + 2) + 1


def test_an_output_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        reference = weakref.ref(tilewise.attention(*leaves(cpu.qkv(4, 4))))
        assert reference() is None
    finally:
        gc.enable()


def test_an_input_changed_before_backward_is_noticed():
    q, k, v = cpu.qkv(4, 4)
    out = tilewise.attention(q.requires_grad_(), k, v)
    k.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("merged", [False, True])
def test_a_vectorised_jacobian_of_the_lse(merged):
    q, k, v = cpu.qkv(3, 4, dim=8)

    def lse(q):
        part = tilewise.attention(q, k, v, return_lse=True)
        return (tilewise.merge(part, part) if merged else part)[1]

    jacobian = torch.autograd.functional.jacobian
    assert torch.equal(jacobian(lse, q, vectorize=True), jacobian(lse, q))


@WAYS_IN
def test_a_gradient_of_zero_with_no_memory(run):
    tensors = leaves(cpu.qkv(4, 4))
    found = torch.autograd.grad(run(*tensors).sgn().sum(), tensors)
    assert not any(gradient.any() for gradient in found)


def test_backward_may_run_twice(make):
    tensors = leaves(make.qkv(70, 70))
    out = tilewise.attention(*tensors, dropout=0.3, deterministic=True)
    first, second = (
        named(torch.autograd.grad(out.sum(), tensors, retain_graph=True)) for _ in range(2)
    )
    assert_same_bits(first, second)


@WAYS_IN
def test_autocast(device, run):
    tensors = leaves(Maker(device, torch.float32).qkv(70, 70, heads=2))
    rounded = named([tensor.detach().bfloat16() for tensor in tensors])
    with torch.autocast(device, torch.bfloat16):
        out = run(*tensors)
    oracle.Expectation(**rounded).check(out.detach())
    d_out = torch.randn_like(out)
    found = named([gradient.bfloat16() for gradient in torch.autograd.grad(out, tensors, d_out)])
    gradient_oracle.Expectation(rounded, d_out).check(found)


def test_autocast_leaves_float64_alone():
    with torch.autocast("cpu", torch.bfloat16):
        assert tilewise.attention(*cpu.qkv(4, 4)).dtype == torch.float64


@WAYS_IN
def test_a_second_derivative_is_an_error(run):
    q, k, v = cpu.qkv(4, 4)
    (dq,) = torch.autograd.grad(run(q.requires_grad_(), k, v).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        (dq.sum() + q.sum()).backward()
    first = torch.func.grad(lambda q: run(q, k, v).sum())
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.func.grad(lambda q: first(q).sum())(q.detach())


def test_a_second_derivative_of_merge_is_an_error():
    out, lse = tilewise.attention(*cpu.qkv(4, 4), return_lse=True)
    merged, _ = tilewise.merge((out, lse.requires_grad_()), (2 * out, lse.detach()))
    (d_lse,) = torch.autograd.grad(merged.sum(), lse, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        (d_lse.sum() + lse.sum()).backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@WAYS_IN
def test_forward_mode_is_an_error(run):
    q, k, v = cpu.qkv(4, 4)
    with forward_ad.dual_level():
        assert torch.equal(run(q, k, v), tilewise.attention(q, k, v))
        with pytest.raises(NotImplementedError, match="no forward-mode"):
            run(q, forward_ad.make_dual(k, q), v)
    with pytest.raises(NotImplementedError, match="no forward-mode"):
        torch.func.jvp(lambda v: run(q, k, v), (v,), (q,))
    with pytest.raises(NotImplementedError, match="no forward-mode"):
        torch.func.hessian(lambda q: run(q, k, v).sum())(q)
