"""An lm_head that scores only part of the vocabulary, so that a draft step reads far fewer weights."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from nebulasd.kernels.packed import Packed, dequantize
from nebulasd.kernels.vocabulary import score_ids, widen
from nebulasd.model.checkpoint.quantization import LM_HEAD
from nebulasd.model.checkpoint.tensors import Module
from nebulasd.model.network.loader import CPU, Loader, Preparation
from nebulasd.model.network.weights import DummyWeights


class ReducedLmHead:
    """Scores the first `size` ids with a matmul, and any further ids one by one.

    A BPE tokenizer numbers its tokens in the order that it learnt them, so the first are the most frequent.
    """

    def __init__(self, loader: Loader, module: Module, size: int, dense: Tensor | None = None) -> None:
        """`dense` is the whole lm_head, if the model already has it unquantized on its device."""
        self.size = size
        self.is_dummy = isinstance(loader.weights, DummyWeights)
        self.device = loader.device
        self._dtype = loader.activation_dtype
        self._scale = loader.config.scales.logits
        self.vocab = module.outputs[0]
        loader = replace(loader, preparation=Preparation())
        first_rows = partial(loader.by_outputs, [module._replace(rows=(slice(0, size),))], LM_HEAD)
        self._first = loader.linear_of(LM_HEAD, loader.laid_out(LM_HEAD, first_rows))
        if dense is None:  # on a CPU this stays a view of the file, of which few pages are ever read
            shape, quantization = (self.vocab, module.inputs), loader.config.quantization
            matrix = loader.weights.matrix(
                module.name, shape, quantization=quantization, device=CPU, dtype=None
            )
            dense = dequantize(matrix).bfloat16() if isinstance(matrix, Packed) else matrix
        self._dense = dense.to(loader.device)

    def __call__(self, x: Tensor, ids: Tensor, spans: Tensor) -> Tensor:
        """Return [rows, vocabulary], with -inf for all but the first ids and each row's span of `ids`."""
        x = x.to(self._dtype)  # a head may run in bfloat16 under a float16 target
        x = x if self._scale == 1 else x * self._scale
        logits = widen(self._first(x), self.vocab)
        score_ids(x, self._dense, ids, spans, logits)
        return logits
