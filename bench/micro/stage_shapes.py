"""The batches that `bench stages` times."""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from nebulasd.bench.common.roofline import LowerBound, Roofline
from nebulasd.bench.common.stage_rig import StageRig
from nebulasd.ragged import blocks_for
from nebulasd.runtime.worker.calibrate import synthetic_run
from nebulasd.scheduler.cost import BatchShape
from nebulasd.scheduler.messages import DRAFT, Run


@dataclass(frozen=True)
class Grid:
    batches: list[int]
    contexts: list[int]
    depths: list[int]
    chunks: list[int]  # tokens in a prefill
    passes: int


GPU = Grid([1 << i for i in range(10)], [128, 1024, 8192], [0, 1, 4, 7], [128, 512, 2048], passes=15)
CPU = Grid([1, 2, 4, 8, 16, 32, 64], [64, 512], [0, 4], [32, 128, 512], passes=3)
QUICK = Grid([1, 4], [16, 64], [0, 4], [32], passes=1)
PROMPT = 128  # a longer chunk is made of several prompts


class Shape(NamedTuple):
    """A batch of identical requests, each with `context` computed tokens and `intake` new ones.

    The field names are columns of the stored results.
    """

    kind: str
    batch: int
    context: int
    depth: int
    intake: int = 1

    def tokens_and_logits(self, stage: int) -> tuple[int, int]:
        """Return how many tokens each request runs, and how many it samples."""
        return (self.intake, self.depth) if stage == DRAFT else (self.intake + self.depth, self.depth + 1)

    def length(self, stage: int) -> int:
        return self.context + sum(self.tokens_and_logits(stage))

    def blocks(self, stage: int) -> int:
        return self.batch * blocks_for(self.length(stage))

    def run(self, rig: StageRig, blocks: int, then: int = 0) -> Run:
        count, num_logits = self.tokens_and_logits(rig.stage)
        vocab = rig.model.config.vocab_size
        return synthetic_run(rig.stage, self.batch, count, self.context, num_logits, blocks, then, vocab)

    def workload(self, stage: int) -> BatchShape:
        tokens = self.batch * self.tokens_and_logits(stage)[0]
        steps = self.depth if stage == DRAFT else 0
        return BatchShape(self.batch, tokens, self.batch * self.context, steps)

    def lower_bound(self, stage: int, roofline: Roofline) -> LowerBound:
        if stage == DRAFT and roofline.config.pard_token is not None:
            tokens = self.batch * (self.intake + self.depth - 1)
            return roofline.forward(tokens, self.batch * self.depth, self.batch * self.context, self.batch)
        if stage == DRAFT:
            return roofline.draft_round(self.batch, self.intake, self.context, self.depth)
        count, num_logits = self.tokens_and_logits(stage)
        return roofline.forward(
            self.batch * count, self.batch * num_logits, self.batch * self.context, self.batch
        )


def shapes_of(stage: int, grid: Grid) -> list[Shape]:
    # A draft has no round at depth 0. One forward, the paper's figure 6a, takes its place.
    least_depth = 1 if stage == DRAFT else 0
    depths = sorted({max(depth, least_depth) for depth in grid.depths})
    shapes = [Shape("round", b, c, d) for d, c, b in product(depths, grid.contexts, grid.batches)]
    for chunk in grid.chunks:
        shapes.append(Shape("prefill", -(-chunk // PROMPT), 0, least_depth, min(chunk, PROMPT)))
    if stage == DRAFT:  # after a proposal that was accepted whole, the draft is two tokens behind
        shapes += [Shape("catch-up", batch, grid.contexts[0], depths[-1], 2) for batch in grid.batches]
    return shapes
