from nebulasd.model import graphs
from tests.model.driver import generate, load, make_drafter, make_verifier, prompts
from tests.tiny import reference


def test_speculation_on_the_triton_kernels(device, pairs, monkeypatch):
    # `make gpu-sanitize` turns the caching allocator off, and no graph can be captured without it.
    monkeypatch.setattr(graphs, "recorder", lambda device: None)
    target, draft = pairs["llama"]
    members = prompts(2, 14)
    expected = [reference(target, member.tokens, 5) for member in members]
    verifier, drafter = make_verifier(load(target, device)), make_drafter(load(draft, device))
    assert generate(verifier, members, 5, drafter, depth=2) == expected
    assert any(sum(member.accepted) for member in members)
