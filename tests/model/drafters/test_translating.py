"""A draft with another tokenizer."""

import json
import random
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from nebulasd import SamplingParams
from nebulasd.text.spelling import Spelling, same_ids
from tests.runtime.support import TWO_AND_TWO, engine, greedy, on_gpu, prompts, references, tokens
from tests.tiny import VOCAB, make_pair

TEXT = "naïve cafés in 東京, and the sky over the sea 🌊"


def reordered(target, folder):
    shutil.copytree(target, folder)
    tensors = load_file(folder / "model.safetensors")
    for key in "model.embed_tokens.weight", "lm_head.weight":
        tensors[key][:256] = tensors[key][:256].flip(0)
    save_file(tensors, folder / "model.safetensors", dict(format="pt"))
    spec = json.loads((folder / "tokenizer.json").read_text())
    spec["model"]["vocab"] = {name: 255 - id for name, id in spec["model"]["vocab"].items()}
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return str(folder)


def trained(folder, byte_level):
    tokenizer = Tokenizer(models.BPE())
    if byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    else:
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    alphabet = pre_tokenizers.ByteLevel.alphabet() * byte_level
    tokenizer.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=VOCAB, initial_alphabet=alphabet))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return str(folder)


def test_bytes_keep_their_spelling_wherever_they_are_cut(tmp_path):
    bytewise, pieces = (Spelling(trained(tmp_path / str(kind), kind), VOCAB) for kind in (True, False))
    data, rng = TEXT.encode(), random.Random(0)
    for _ in range(200):
        start, end = sorted(rng.choices(range(len(data) + 1), k=2))
        assert bytewise.decode(bytewise.encode(data[start:end])) == data[start:end]
        part = TEXT[start:end].encode()  # SentencePiece would put a space before it
        assert pieces.decode(pieces.encode(part)) == part
    assert len(bytewise.encode(b" the")) == 1


@pytest.mark.parametrize(
    "options", [TWO_AND_TWO | dict(kv="evict", transfer="stream"), on_gpu({})], ids=["cpu", "gpu"]
)
def test_a_draft_that_knows_the_text_is_always_accepted(options, tmp_path):
    """It is the target with its ids reordered, and has no control tokens. Its bytes are seldom text."""
    target = make_pair(tmp_path, "llama", vocab_size=256, eos_token_id=None)[0]
    pair, batch = (target, reordered(target, tmp_path / "other")), prompts([3, 20, 70])
    params = [SamplingParams(temperature=t, seed=1, max_tokens=21) for t in (0, 1, 0)]
    with engine(pair, **options | dict(max_num_batched_tokens=48), draft_ahead="off") as llm:
        for _ in range(2):
            results = llm.generate(batch, params)
            assert [(result.stats.accepted, result.stats.drafted) for result in results] == [(16, 16)] * 3
            assert tokens(results[::2]) == references(pair, batch[::2], 21)


def test_a_draft_whose_tokens_span_and_split_characters_changes_no_output(pairs, tmp_path):
    target, draft = pairs["qwen3"]
    other = Path(shutil.copytree(draft, tmp_path / "other"))
    (other / "tokenizer.json").write_text(json.dumps(json.loads((other / "tokenizer.json").read_text())))
    assert same_ids(target, str(other)) and not same_ids(target, trained(other, byte_level=True))
    batch = [list(TEXT.encode()[:end]) for end in (3, 18, 54)] + [[270]]
    with engine((target, str(other)), draft_ahead="on", max_num_batched_tokens=32) as llm:
        assert tokens(llm.generate(batch, greedy(24))) == references(pairs["qwen3"], batch, 24)
        assert llm.stats().drafted > 50
