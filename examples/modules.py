"""Plain modules as drafters, with no paged KV to manage.

nebulasd generate --draft examples.modules:Small --draft-config '{"name": "HuggingFaceTB/SmolLM2-135M"}' "..."
nebulasd generate --draft examples.modules:Recall "Say three times: the sky is blue."
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nebulasd import ModuleDrafter


class Small(ModuleDrafter):
    """Any model that transformers runs, if it has the target's tokenizer."""

    def __init__(self, target: Any, name: str) -> None:
        super().__init__(target)
        self.name = name

    def load_weights(self, device: torch.device, dtype: torch.dtype, target: Any) -> None:
        from transformers import AutoModelForCausalLM

        self.model = AutoModelForCausalLM.from_pretrained(self.name, dtype=dtype).to(device)

    def logits(self, tokens: Tensor, states: Tensor, memo: dict[str, Any], known: int) -> Tensor:
        cache = memo.get("kv")
        if cache is not None and (stale := cache.get_seq_length() - known):
            cache.crop(-stale)
        output = self.model(tokens[None, known:], past_key_values=cache, logits_to_keep=1)
        memo["kv"] = output.past_key_values
        return output.logits[0, -1]


class Recall(ModuleDrafter):
    """Finds the earlier position whose hidden state is most like the latest, and proposes what the target
    predicted from there.
    """

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        self.taps = (target.layers // 2, target.layers)

    def load_weights(self, device: torch.device, dtype: torch.dtype, target: Any) -> None:
        self.target = target

    def logits(self, tokens: Tensor, states: Tensor, memo: dict[str, Any], known: int) -> Tensor:
        middle, final = states.unbind(1)
        ahead = len(tokens) - len(states)  # tokens that the target has not run
        likeness = F.cosine_similarity(middle[:-ahead], middle[-1:])
        # Prefer a position that was followed, `ahead` tokens later, by the latest token.
        likeness += tokens[ahead : len(states)] == tokens[-1]
        return self.target.logits(final[likeness.argmax() + ahead if len(likeness) else -1])
