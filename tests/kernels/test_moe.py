import pytest
import torch
import torch.nn.functional as F

from nebulasd.kernels.moe import mix, mix_reference, route, route_reference
from nebulasd.kernels.packed import pack


def lists(routing):
    return [sorted(pairs[:count]) for count, pairs in zip(routing.counts.tolist(), routing.pairs.tolist())]


def dense_experts(experts, hidden, width, like):
    gate_up, down = torch.randn(experts * 2 * width, hidden), torch.randn(experts * hidden, width)
    return (gate_up / hidden**0.5).to(like), (down / width**0.5).to(like)


def test_the_references_match_the_definition():
    torch.manual_seed(0)
    x, logits = torch.randn(9, 16), torch.randn(9, 6)
    gate_up, down = dense_experts(6, 16, 8, x)
    gate, up = torch.einsum("eoi,ti->teo", gate_up.view(6, 16, 16), x).chunk(2, 2)
    every = torch.einsum("eoi,tei->teo", down.view(6, 16, 8), F.silu(gate) * up)
    shares = logits.softmax(1) * (logits >= logits.topk(2).values[:, 1:])
    mixed = mix_reference(x, route_reference(logits, None, 2, False), gate_up, down)
    torch.testing.assert_close(mixed, torch.einsum("te,teo->to", shares, every))


@pytest.mark.parametrize(("experts", "chosen", "normalized"), [(128, 8, True), (5, 5, False), (40, 3, False)])
def test_routing(experts, chosen, normalized, device, dtype):
    logits = torch.randn(7, experts).mul(4).round().to(device, dtype)  # so that scores tie
    logits[0, 0] = 1000  # the others' probabilities are 0
    live = torch.tensor([True] * 5 + [False] * 2, device=device)
    for mask in None, live:
        ours, reference = (
            function(logits, mask, chosen, normalized) for function in (route, route_reference)
        )
        assert lists(ours) == lists(reference)
        assert ours.counts.sum() == chosen * (7 if mask is None else 5)
        torch.testing.assert_close(ours.shares, reference.shares)


# The tokens take each tiling in turn. The first expert gets them all, and the last gets none.
@pytest.mark.parametrize(
    ("tokens", "hidden", "width"), [(1, 136, 24), (17, 64, 136), (33, 72, 32), (65, 32, 16)]
)
def test_mixing(tokens, hidden, width, device, dtype, assert_close):
    x, logits = torch.randn(tokens, hidden).to(device, dtype), torch.randn(tokens, 5, device=device)
    logits[:, 0], logits[:, 4] = 3, -9
    routing, matrices = route_reference(logits, None, 2, True), dense_experts(5, hidden, width, x)
    for matrix in matrices:
        matrix.unflatten(0, (5, -1))[4] = torch.nan
    ours = mix(x, routing, *matrices)
    assert ours.isfinite().all()
    assert_close(ours, mix_reference(x, routing, *matrices))


@pytest.mark.parametrize(
    ("kind", "group", "shifted"), [("int4", 32, True), ("int8", 0, False), ("fp8", 16, False)]
)
def test_quantized_experts(kind, group, shifted, device, dtype, assert_close):
    def random(outputs, inputs):
        top = dict(int4=16, int8=256, fp8=80)[kind]
        codes = torch.randint(top, (outputs, inputs), dtype=torch.uint8, device=device)
        if kind == "fp8":
            codes |= 128 * torch.randint_like(codes, 2)
        scales = torch.rand(outputs, inputs // (group or inputs), device=device) / (2 * top)
        zeros = torch.randint_like(scales, 6, 10, dtype=torch.uint8) if shifted else None
        return pack(kind, codes, scales, zeros, group)

    x, matrices = torch.randn(4, 160).to(device, dtype), (random(3 * 2 * 32, 160), random(3 * 160, 32))
    routing = route_reference(torch.randn(4, 3, device=device), None, 2, True)
    assert_close(mix(x, routing, *matrices), mix_reference(x, routing, *matrices))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on NaN
def test_a_row_depends_on_no_other(device):
    x, logits = torch.randn(2, 20, 32).to(device, torch.float16)
    logits, matrices = logits[:, :4].contiguous(), dense_experts(4, 32, 16, x)
    whole = mix(x, route(logits, None, 2, True), *matrices)
    x, logits = x.flip(0), logits.flip(0)
    x[[0, 19]] = logits[[0, 19]] = torch.nan
    out = mix(x, route(logits, torch.arange(20, device=device) < 18, 2, True), *matrices)
    assert out[0].isnan().all() and not out[18:].any()
    assert torch.equal(out[1:18], whole.flip(0)[1:18])
