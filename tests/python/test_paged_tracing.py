"""Calls over pages under torch.compile and torch.export."""

import pytest
import torch

import tilewise
from inputs import Maker
from paged_inputs import FLOAT8, bits
from tilewise.flash_attn import flash_attn_with_kvcache

cpu = Maker("cpu", torch.float32)


@pytest.fixture(autouse=True)
def _nothing_is_compiled_yet():
    torch.compiler.reset()


def through_our_functions(q, k, v, pool, table, lengths, cos, sin):
    where = {"key_lengths": lengths, "block_table": table}
    q = tilewise.append_kv(k, v, pool[0], pool[1], rotary_cos=cos, rotary_sin=sin, q=q, **where)
    out = torch.empty_like(q)
    _, lse = tilewise.paged_attention(
        q, pool[0], pool[1], table, lengths + k.shape[1], window=(9, 0), return_lse=True, out=out
    )
    return out, lse


def through_flash_attn(q, k, v, pool, table, lengths, cos, sin):
    return flash_attn_with_kvcache(
        q, pool[0], pool[1], k, v, cos, sin, lengths, block_table=table, return_softmax_lse=True
    )


def step_inputs(batch, tokens, pool_dtype):
    pool = cpu.normal(2, 7 * batch, 4, 2, 16).to(pool_dtype)
    table = cpu.integers(reversed(range(7 * batch))).view(batch, 7)
    rows = cpu.qkv(tokens, tokens, batch=batch, heads=6, kv_heads=2, dim=16)
    return *rows, pool, table, cpu.integers(range(10, 10 + batch)), *cpu.normal(2, 30, 8).clone()


def assert_same_as_eager(traced, eager, inputs):
    copies = [x.clone() for x in inputs]
    torch.testing.assert_close(traced(*copies), eager(*inputs), rtol=0, atol=0)
    assert torch.equal(bits(copies[3]), bits(inputs[3]))


@pytest.mark.parametrize(
    ("step", "pool_dtype"), [(through_our_functions, FLOAT8), (through_flash_attn, torch.float32)]
)
def test_one_graph_serves_every_batch(step, pool_dtype):
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch, tokens in [(3, 5), (5, 9)]:
            assert_same_as_eager(compiled, step, step_inputs(batch, tokens, pool_dtype))


def test_an_exported_step_writes_its_pool():
    class Step(torch.nn.Module):
        def forward(self, *inputs):
            return through_our_functions(*inputs)

    program = torch.export.export(Step(), step_inputs(3, 5, torch.float32))
    assert_same_as_eager(program.module(), Step(), step_inputs(3, 5, torch.float32))


def test_derivatives_are_refused_when_traced_too():
    q, _, _, pool, table, lengths, *_ = step_inputs(3, 5, torch.float32)

    def attend(q):
        return tilewise.paged_attention(q, pool[0], pool[1], table, lengths)

    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(attend, (q,), (q,))
    compiled, q = torch.compile(attend, backend="aot_eager"), q.requires_grad_()
    with pytest.raises(NotImplementedError, match="q requires a gradient"):
        compiled(q)
    with torch.no_grad():
        assert torch.equal(compiled(q), attend(q))
