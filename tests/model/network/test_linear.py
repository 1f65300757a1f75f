import pytest
import torch

from nebulasd.kernels.cpu.panels import Panels
from nebulasd.kernels.cpu.word_panels import WordPanels
from nebulasd.model.network.linear import lay_out, narrowest
from tests.model.driver import CPU
from tests.quantize import random_packed


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (2.0**-40, torch.bfloat16),
        (1 + 2**-10, torch.float16),
        (1 + 2**-12, torch.float32),
        (torch.nan, torch.float32),
    ],
)
def test_a_matrix_is_narrowed_only_if_its_last_weight_survives_too(value, dtype):
    weight = torch.ones(300, 8)
    weight[-1, -1] = value
    assert narrowest(weight).dtype == dtype


@pytest.mark.parametrize(
    ("kind", "asked", "layout"), [("int4", False, Panels), ("int4", True, WordPanels), ("fp8", True, Panels)]
)
def test_activations_become_int8_only_if_asked_and_only_beside_integer_weights(kind, asked, layout):
    assert type(lay_out(random_packed(kind, 32, False, 8, 64), CPU, torch.float32, asked)) is layout
