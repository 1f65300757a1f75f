"""Trains an EAGLE-3 draft head (arXiv 2503.01840) on a target's own answers to a file of prompts.

    python train_head.py HuggingFaceTB/SmolLM2-360M-Instruct prompts.jsonl head
    nebulasd generate --target HuggingFaceTB/SmolLM2-360M-Instruct --draft head "Why is the sky blue?"

The engine answers, transformers gives the hidden states, and PyTorch trains. Each phase keeps its work in
`head/work`, so the same command resumes. At the end, the engine's proposals are compared with the trainer's.
"""

import argparse
import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForCausalLM

from nebulasd import LLM, SamplingParams, read_prompts

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HELD_OUT = 24  # the file's first prompts, which are not trained on
DRAFT_VOCAB = 4096  # the head proposes only the commonest tokens, which makes its `lm_head` cheap
PASSES = 2  # each pass after the first learns to draft from the head's own output
TEXTS_PER_STEP = 2
LEARNING_RATE = 7e-4
STATE_WEIGHT = 3  # in the loss, of the distance from the target's final state
THETA, EPS = 10_000.0, 1e-5

Cache = list[tuple[Tensor, Tensor]]  # the keys and values of each earlier pass


@dataclass
class Eagle3:
    """The head as plain formulas over a checkpoint's tensors. The engine's tests use it as their oracle."""

    tensors: dict[str, Tensor]
    head_dim: int
    theta: float = THETA
    layer: str = "layers.0"
    norm_before_residual: bool = False
    norm_output: bool = True

    def first_states(self, features: Tensor) -> Tensor:
        """Project the target's tapped hidden states, [positions, taps, hidden], to the head's own."""
        if "input_norm.weight" in self.tensors:
            features = self.rms(features.flatten(1), "input_norm").view_as(features)
        if "fc_norm.0.weight" in self.tensors:
            features = torch.stack([self.rms(f, f"fc_norm.{i}") for i, f in enumerate(features.unbind(1))], 1)
        return self.linear(features.flatten(1), "fc")

    def forward(self, states: Tensor, embedded: Tensor, mask: Tensor, cache: Cache) -> tuple[Tensor, Tensor]:
        """Row p has the state of position p and the token of p + 1, and predicts the token of p + 2.

        Returns the input of `lm_head`, and the states for the next pass.
        """
        normed = self.rms(states, f"{self.layer}.hidden_norm")
        x = torch.cat([self.rms(embedded, f"{self.layer}.input_layernorm"), normed], 1)
        residual = normed if self.norm_before_residual else states
        y = self.mlp(residual + self.attention(x, self.layer, mask, cache), self.layer)
        output = self.rms(y, "norm")
        return output, output if self.norm_output else y

    def attention(self, x: Tensor, layer: str, mask: Tensor, cache: Cache) -> Tensor:
        """Attend to the cache and to `x`, whose rows lie one position later with each pass."""
        at = f"{layer}.self_attn"
        q, k, v = (self.linear(x, f"{at}.{n}_proj").unflatten(1, (-1, self.head_dim)) for n in "qkv")
        if f"{at}.q_norm.weight" in self.tensors:
            q, k = self.rms(q, f"{at}.q_norm"), self.rms(k, f"{at}.k_norm")
        positions = torch.arange(len(x), device=x.device) + len(cache)
        q = self.rotate(q, positions)
        cache.append((self.rotate(k, positions), v))
        k, v = (torch.cat(parts) for parts in zip(*cache))
        q, k, v = (part.transpose(0, 1)[None] for part in (q, k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        return self.linear(mixed[0].transpose(0, 1).flatten(1), f"{at}.o_proj")

    def rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        frequencies = self.theta ** -(torch.arange(0, self.head_dim, 2, device=x.device) / self.head_dim)
        angles = positions[:, None, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        low, high = x.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    def mlp(self, y: Tensor, layer: str) -> Tensor:
        x = self.rms(y, f"{layer}.post_attention_layernorm")
        gated = F.silu(self.linear(x, f"{layer}.mlp.gate_proj")) * self.linear(x, f"{layer}.mlp.up_proj")
        return y + self.linear(gated, f"{layer}.mlp.down_proj")

    def linear(self, x: Tensor, name: str) -> Tensor:
        return F.linear(x, self.tensors[f"{name}.weight"])

    def rms(self, x: Tensor, name: str) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], self.tensors[f"{name}.weight"], EPS)


class Trainer:
    """A new head for transformers' model `target`. It shares the embedding, and copies rows of `lm_head`."""

    def __init__(self, target: Any, texts: list[list[int]]) -> None:
        self.target = target
        shape = target.config
        self.taps = [shape.num_hidden_layers // 4, shape.num_hidden_layers // 2, shape.num_hidden_layers - 1]
        counts = torch.tensor([token for text in texts for token in text]).bincount(None, shape.vocab_size)
        self.vocab = counts.argsort(descending=True, stable=True)[:DRAFT_VOCAB].sort().values.to(DEVICE)
        hidden, mlp = shape.hidden_size, shape.intermediate_size
        head_dim = getattr(shape, "head_dim", None) or hidden // shape.num_attention_heads
        q, kv = shape.num_attention_heads * head_dim, shape.num_key_value_heads * head_dim
        matrices = {"self_attn.q_proj": (q, 2 * hidden), "self_attn.o_proj": (hidden, q)}
        matrices |= {f"self_attn.{name}_proj": (kv, 2 * hidden) for name in "kv"}
        matrices |= {f"mlp.{name}_proj": (mlp, hidden) for name in ("gate", "up")}
        matrices |= {"mlp.down_proj": (hidden, mlp)}
        norms = [f"layers.0.{n}" for n in ("hidden_norm", "input_layernorm", "post_attention_layernorm")]
        torch.manual_seed(0)
        tensors = {f"layers.0.{name}": 0.02 * torch.randn(size) for name, size in matrices.items()}
        tensors["fc"] = 0.02 * torch.randn(hidden, 3 * hidden)
        tensors |= {
            name: torch.ones(hidden) for name in [*norms, "norm", *(f"fc_norm.{i}" for i in range(3))]
        }
        self.trained = {f"{name}.weight": t.to(DEVICE).requires_grad_() for name, t in tensors.items()}
        lm_head = target.lm_head.weight[self.vocab].float()
        self.head = Eagle3(self.trained | {"lm_head.weight": lm_head}, head_dim)

    def hidden_states(self, text: list[int]) -> Tensor:
        """Return [positions, 4, hidden]: the three taps, and the final state that gives the logits."""
        states = self.target.base_model(torch.tensor([text], device=DEVICE), output_hidden_states=True)
        return torch.stack([states.hidden_states[tap][0] for tap in [*self.taps, -1]], 1)

    def draft(self, text: list[int], hidden: Tensor) -> list[Tensor]:
        """Draft from every position at once. Row p of pass s stands in for the final state of p + 1 + s."""
        embedded = self.target.get_input_embeddings()(torch.tensor(text, device=DEVICE))
        states = self.head.first_states(hidden[:, :-1])
        rows = torch.arange(len(text), device=DEVICE)
        mask = rows <= rows[:, None]
        outputs = []
        cache: Cache = []
        for step in range(1, PASSES + 1):
            output, states = self.head.forward(states, embedded.roll(-step, 0), mask, cache)
            outputs.append(output[:-step])  # the last rows have run past the text
            mask = torch.cat([mask, rows == rows[:, None]], 1)  # of later passes, a row sees only its own
        return outputs

    def loss(self, text: list[int], hidden: Tensor) -> Tensor:
        """The cross-entropy against the target's distribution, and the distance from its final state."""
        final = hidden[:, -1].float()
        wanted = self.head.linear(final, "lm_head").float().softmax(1)
        losses = [
            F.cross_entropy(self.head.linear(output, "lm_head"), wanted[step:])
            + STATE_WEIGHT * F.smooth_l1_loss(output, final[step:])
            for step, output in enumerate(self.draft(text, hidden), 1)
        ]
        return torch.stack(losses).mean()

    @torch.no_grad()
    def predict(self, text: list[int], hidden: Tensor) -> list[list[int]]:
        """Return each pass's likeliest tokens. Item p of pass s is the guess at token p + 2 + s."""
        logits = [self.head.linear(output, "lm_head") for output in self.draft(text, hidden)]
        return [self.vocab[each.argmax(1)].tolist() for each in logits]

    def save(self, folder: Path) -> None:
        """Save the head in the speculators library's format, rounded to bfloat16 so that it drafts faster."""
        for tensor in self.head.tensors.values():
            tensor.data.copy_(tensor.bfloat16())
        shape = self.target.config
        copied = "hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
        layer = {key: getattr(shape, key) for key in [*copied.split(), "max_position_embeddings"]}
        layer |= dict(model_type="llama", num_hidden_layers=1, head_dim=self.head.head_dim)
        layer |= dict(rope_theta=THETA, rms_norm_eps=EPS)
        config = dict(
            speculators_model_type="eagle3",
            transformer_layer_config=layer,
            draft_vocab_size=len(self.vocab),
            eagle_aux_hidden_state_layer_ids=self.taps,
            fc_norm=True,
            norm_before_residual=self.head.norm_before_residual,
            norm_output=self.head.norm_output,
        )
        vocab = self.vocab.cpu()
        tensors = {name: tensor.detach().bfloat16().cpu() for name, tensor in self.head.tensors.items()}
        tensors["d2t"] = vocab - torch.arange(len(vocab))
        tensors["t2d"] = torch.isin(torch.arange(shape.vocab_size), vocab)
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config, indent=2))


def load(name: str, dtype: torch.dtype) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).requires_grad_(False).to(DEVICE)


def keep(value: Any, path: Path) -> None:
    """Save a file whole or not at all, so that an interrupted run can resume."""
    torch.save(value, path.with_suffix(".part"))
    path.with_suffix(".part").replace(path)


def answer(args: argparse.Namespace, chats: list[Any], work: Path) -> list[list[int]]:
    """Return the tokens of each chat with the target's greedy answer."""
    path = work / "texts.pt"
    texts = torch.load(path) if path.exists() else []
    if len(texts) < len(chats):
        params = SamplingParams(temperature=0, max_tokens=args.max_tokens)
        with LLM(target=args.target, draft="none", quantization=args.quantization) as llm:
            for start in tqdm(range(len(texts), len(chats), 256), "answers", unit="batch"):
                results = llm.chat(chats[start : start + 256], params)
                texts += [result.prompt_token_ids + result.token_ids for result in results]
                keep(texts, path)
    return texts


def train(trainer: Trainer, texts: list[list[int]], epochs: int, work: Path) -> None:
    files = [work / f"states-{index}.pt" for index in range(len(texts))]
    for text, file in zip(tqdm(texts, "hidden states", unit="text"), files):
        if not file.exists():
            keep(trainer.hidden_states(text), file)

    optimizer = torch.optim.AdamW(trainer.trained.values(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    done = 0
    if (checkpoint := work / "checkpoint.pt").exists():
        done, tensors, state = torch.load(checkpoint, DEVICE)
        optimizer.load_state_dict(state)
        for name, tensor in tensors.items():
            trainer.trained[name].data.copy_(tensor)
    for epoch in range(done, epochs):
        order = random.Random(epoch).sample(range(len(texts)), len(texts))
        bar = tqdm(range(0, len(order), TEXTS_PER_STEP), f"epoch {epoch + 1} of {epochs}", unit="step")
        for start in bar:
            progress = (epoch + start / len(order)) / epochs
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(progress / 0.03, 1 - progress)
            batch = order[start : start + TEXTS_PER_STEP]
            with torch.autocast(DEVICE.type, torch.bfloat16):
                losses = [trainer.loss(texts[i], torch.load(files[i], DEVICE)) for i in batch]
            loss = torch.stack(losses).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            bar.set_postfix(loss=f"{loss.item():.2f}", refresh=False)
        keep((epoch + 1, trainer.trained, optimizer.state_dict()), checkpoint)


def compare(trainer: Trainer, results: list[Any]) -> None:
    """Print how often the first draft token is right, where the engine drafted and in all of each answer."""
    accepted, right, same, everywhere = [], [], [], []
    for result in results:
        text = result.prompt_token_ids + result.token_ids
        guesses = [-1, -1, *trainer.predict(text, trainer.hidden_states(text))[0]]
        position = len(result.prompt_token_ids)
        everywhere += [guess == token for guess, token in zip(guesses, text)][position + 1 :]
        for round in result.rounds:
            if round.proposed:
                accepted.append(round.accepted > 0)
                right.append(guesses[position] == text[position])
                same.append(guesses[position] == round.proposed[0])
            position += len(round.token_ids)
    print(f"In {len(accepted)} rounds on {len(results)} held-out prompts:")
    print(f"  the engine accepted the first draft token in {sum(accepted)}")
    print(f"  the trainer predicted that token in {sum(right)}")
    print(f"  both proposed the same token in {sum(same)}")
    print(f"Of all {len(everywhere)} positions in those answers, the trainer predicted {sum(everywhere)}.")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train an EAGLE-3 draft head.")
    parser.add_argument("target", help="the Hub name or folder of a chat model")
    parser.add_argument("prompts", help="a prompt file, as for `nebulasd generate`")
    parser.add_argument("head", type=Path, help="the folder to save the head in")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--max-tokens", type=int, default=160, help="of each answer")
    parser.add_argument("--quantization", choices=["int8", "int4"], help="of the target, while it answers")
    args = parser.parse_args(argv)
    try:
        prompts = [prompt.content for prompt in read_prompts(args.prompts)]
    except ValueError as error:
        parser.error(str(error))
    chats: list[Any] = [[{"role": "user", "content": p}] if isinstance(p, str) else p for p in prompts]
    if len(chats) <= HELD_OUT:
        parser.error(f"{args.prompts} has {len(chats)} prompts, and the first {HELD_OUT} are held out")
    work = args.head / "work"
    work.mkdir(parents=True, exist_ok=True)
    inputs = args.target, chats, args.max_tokens
    if (work / "inputs.pt").exists() and torch.load(work / "inputs.pt") != inputs:
        parser.error(f"{work} is from another target, other prompts or another --max-tokens; delete it")
    keep(inputs, work / "inputs.pt")

    texts = answer(args, chats[HELD_OUT:], work)
    trainer = Trainer(load(args.target, torch.bfloat16), texts)
    train(trainer, texts, args.epochs, work)
    trainer.save(args.head)

    trainer.target = None  # the engine needs the memory
    torch.cuda.empty_cache()
    params = SamplingParams(temperature=0, max_tokens=args.max_tokens, explain=True)
    with LLM(target=args.target, draft=str(args.head), depth=1) as llm:
        results = llm.chat(chats[:HELD_OUT], params)
    trainer.target = load(args.target, torch.bfloat16 if DEVICE.type == "cuda" else torch.float32)
    compare(trainer, results)


if __name__ == "__main__":
    main()
