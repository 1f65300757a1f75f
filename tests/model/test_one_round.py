"""The round of speculation that docs/architecture.md shows."""

import re
from pathlib import Path

from tests.tiny import reference

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"


def test_the_round_on_the_architecture_page_gives_the_targets_own_tokens(pairs):
    [code] = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    names = {}
    exec(code, names)
    (target, draft), prompt = pairs["qwen3"], [5, 17, 200, 31]
    expected = reference(target, prompt, 6)

    assert names["one_round"](target, target, prompt) == (expected[1:5], expected)
    proposal, output = names["one_round"](target, draft, prompt)
    assert len(proposal) == 4 and output == expected[: len(output)]
    assert output[1:-1] == proposal[: len(output) - 2]
