"""A tiny MTP head, assembled from transformers' layers, since transformers drops the `mtp.*` tensors."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.model.driver import noisy
from tests.tiny import load_reference


class MtpOracle(torch.nn.Module):
    """Row t takes the target's final state at t and token t + 1, as in vLLM, and predicts token t + 2."""

    def __init__(self, folder):
        super().__init__()
        self._target = [load_reference(folder)]  # in a list, so that its weights are not this module's
        model = self._target[0].model
        config, hidden = model.config, model.config.hidden_size
        self.layers = torch.nn.ModuleList(
            [type(model.layers[0])(config, config.layer_types.index("full_attention"))]
        )
        self.fc = torch.nn.Linear(2 * hidden, hidden, bias=False)
        for name in "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden":
            setattr(self, name, type(model.norm)(hidden, config.rms_norm_eps))
        generator = torch.Generator().manual_seed(2)
        for weight in self.requires_grad_(False).parameters():
            weight.normal_(0, 1.5 / weight.shape[-1] ** 0.5 if weight.ndim > 1 else 0.2, generator=generator)

    def add_to(self, folder):
        file = Path(folder, "model.safetensors")
        head = {f"mtp.{name}": tensor for name, tensor in self.state_dict().items()}
        save_file(
            {name: tensor.clone() for name, tensor in (load_file(file) | head).items()},
            f"{file}.new",
            dict(format="pt"),
        )
        Path(f"{file}.new").replace(file)
        return folder

    @torch.no_grad()
    def propose(self, request, depth, allowed=None):
        """`allowed` are the only ids that it may propose."""
        target, text = self._target[0], list(request.tokens)
        states = target.model(torch.tensor([text[:-1]]), use_cache=False).last_hidden_state
        confidences = []
        for _ in range(depth):
            embedded = self.pre_fc_norm_embedding(target.model.embed_tokens(torch.tensor([text[1:]])))
            x = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(states)], 2))
            positions = torch.arange(x.shape[1])[None]
            axes = positions if target.config.model_type == "qwen3_next" else positions.expand(3, 1, -1)
            mask = torch.full((x.shape[1],) * 2, -torch.inf).triu(1)[None, None]
            x = self.layers[0](x, position_embeddings=target.model.rotary_emb(x, axes), attention_mask=mask)
            state = self.norm(x)[:, -1:]
            scores = noisy(target.lm_head(state[0]), request, len(text))[0]
            if allowed is not None:
                scores = scores.where(
                    torch.isin(torch.arange(len(scores)), torch.tensor([*allowed])), -torch.inf
                )
            text.append(int(scores.argmax()))
            confidences.append(float(scores.softmax(0).max()))
            states = torch.cat([states, state], 1)
        return text[len(request.tokens) :], confidences


def wrap(folder):
    """Store a text model as published: beside a vision tower, with its config under `text_config`."""
    file, config = Path(folder, "model.safetensors"), Path(folder, "config.json")
    tensors = {
        name.replace("model.", "model.language_model.", 1): each.clone()
        for name, each in load_file(file).items()
    }
    file.unlink()
    save_file(tensors | {"model.visual.pos_embed.weight": torch.zeros(4, 4)}, file, dict(format="pt"))
    text = json.loads(config.read_text())
    name = text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")
    outer = dict(architectures=[name], model_type=text["model_type"].removesuffix("_text"), eos_token_id=None)
    config.write_text(json.dumps(outer | dict(text_config=text, vision_config={})))
    return folder
