from tests.model.driver import generate, load, make_drafter, make_verifier, prompts
from tests.tiny import reference


def test_speculation_on_the_triton_kernels(device, pairs):
    target, draft = pairs["llama"]
    members = prompts(2, 14)
    expected = [reference(target, member.tokens, 5) for member in members]
    verifier, drafter = make_verifier(load(target, device)), make_drafter(load(draft, device))
    assert generate(verifier, members, 5, drafter, depth=2) == expected
    assert any(sum(member.accepted) for member in members)
