from nebulasd.model.step import graphs
from tests.model.driver import generate, load, make_drafter, make_verifier, prompts
from tests.quantize import quantize_checkpoint
from tests.tiny import make_pair, reference


def test_speculation_on_the_triton_kernels(device, pairs, monkeypatch):
    # `make gpu-sanitize` turns the caching allocator off, and no graph can be captured without it.
    monkeypatch.setattr(graphs, "recorder", lambda device: None)
    target, draft = pairs["llama"]
    sequences = prompts(2, 14)
    expected = [reference(target, sequence.tokens, 5) for sequence in sequences]
    verifier, drafter = make_verifier(load(target, device)), make_drafter(draft, device)
    assert generate(verifier, sequences, 5, drafter, depth=2) == expected
    assert any(sum(sequence.accepted) for sequence in sequences)


def test_quantized_experts_on_the_triton_kernels(device, tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "recorder", lambda device: None)
    folder = make_pair(tmp_path, "qwen3_moe", num_hidden_layers=1, num_experts=4, num_experts_per_tok=2)[0]
    packed, dense = quantize_checkpoint(folder, tmp_path, "awq", lambda module: ".experts." in module)
    [sequence] = prompts(4)
    expected = reference(dense, sequence.tokens, 3)
    assert generate(make_verifier(load(packed, device)), [sequence], 3) == [expected]
