"""What shared noise costs in acceptance rate, against rejection sampling, on a real pair's logits."""

import argparse
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

from nebulasd.bench.common.report import Row, save, table
from nebulasd.model.checkpoint.hub import fetch
from nebulasd.runtime.setup.layout import SMALL_PAIR

TEMPERATURES = (0.6, 1.0)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", default=SMALL_PAIR[1], help="Hub name or folder (default: %(default)s)")
    parser.add_argument("--draft", default=SMALL_PAIR[0], help="Hub name or folder (default: %(default)s)")


def agreement(p: Tensor, q: Tensor) -> Tensor:
    """Return the probability that samples from p and q with the same Gumbel noise are the same token.

    Both are token i with probability 1 / sum over j of max(p_j / p_i, q_j / q_i). With tokens sorted by
    p / q, the first term is the larger for j >= i, and the second for j < i.
    """
    order = (p / q).argsort(-1)
    p, q = p.gather(-1, order), q.gather(-1, order)
    return (1 / (p.flip(-1).cumsum(-1).flip(-1) / p + (q.cumsum(-1) - q) / q)).sum(-1)


@torch.no_grad()
def run(args: argparse.Namespace) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    device = "cuda" if torch.cuda.is_available() else "cpu"
    folders = [fetch(name, weights=True) for name in (args.target, args.draft)]
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    models: list[Any] = [AutoModelForCausalLM.from_pretrained(f, dtype=dtype).to(device) for f in folders]
    tokenizer = AutoTokenizer.from_pretrained(folders[0], padding_side="left")
    texts = files("nebulasd.bench").joinpath("prompts.txt").read_text().splitlines()
    if args.quick:
        texts = texts[:2]
    chats = [[dict(role="user", content=text)] for text in texts]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    inputs = inputs.to(device)
    length = 4 if args.quick else 32
    vocab = min(model.config.vocab_size for model in models)
    rows: list[Row] = []
    torch.manual_seed(0)
    for temperature in TEMPERATURES:
        sampling = dict(do_sample=True, temperature=temperature, top_k=0, top_p=1.0)
        answers = models[0].generate(**inputs, **sampling, max_new_tokens=length, min_new_tokens=length)
        probabilities = []
        for answer, mask in zip(answers, inputs["attention_mask"]):
            ids = answer[None, int((mask == 0).sum()) : -1]
            logits = (model(ids, logits_to_keep=length).logits[0, :, :vocab].double() for model in models)
            p, q = ((each / temperature).softmax(-1).clamp(min=1e-100) for each in logits)
            probabilities.append(torch.stack([torch.minimum(p, q).sum(-1), agreement(p, q)]))
        rejection, shared = torch.cat(probabilities, 1).mean(1).tolist()
        row = dict(temperature=temperature, positions=len(texts) * length, rejection_sampling=rejection)
        rows.append(row | dict(shared_noise=shared, loss=1 - shared / rejection))
    table(rows, f"Probability that a token of {args.draft} is accepted, along the samples of {args.target}")
    save(args.out, "noise", dict(target=args.target, draft=args.draft), rows)
