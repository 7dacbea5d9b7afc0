"""A table that is also a linear layer's weights is stored once, and the stock runtime reads it."""

import mmap

import pytest
import torch
from executorch.exir._serialize._program import deserialize_pte_binary
from torch import nn

from nbhelpers._core import upstream
from nbhelpers.export import lowering
from nbhelpers.export.contents import read_contents
from nbhelpers.export.layers import QuantizedLinear
from nbhelpers.export.prompt_cache import PromptCache
from nbhelpers.export.sizes import LINEARS, TABLE
from nbhelpers.quantize.weights import Quantized

ROWS, WIDTH, GROUP, CHUNK = 515, 64, 32, 8
TABLE_BYTES = ROWS * WIDTH // 2
CALL = [torch.tensor([[5, 514, 77]]), torch.tensor([0])]


def random_matrix(rows):
    integers = torch.randint(-8, 8, (rows, WIDTH), dtype=torch.int8)
    return Quantized(integers, torch.rand(rows, WIDTH // GROUP).bfloat16().float() + 1)


class Tied(nn.Module):
    """An embedding whose table is packed as XNNPACK packs the output layer, between two others."""

    def __init__(self, differs_in_one_byte):
        super().__init__()
        torch.manual_seed(0)
        output = random_matrix(ROWS)
        nibbles = (output.integers + 8).to(torch.uint8)
        self.table = nn.Buffer(nibbles[:, 1::2] << 4 | nibbles[:, 0::2])
        self.table[400, 0] ^= differs_in_one_byte  # in a row that `CALL` does not look up
        self.scales = nn.Buffer(torch.rand(ROWS, WIDTH // GROUP))
        matrices = (random_matrix(WIDTH), output, random_matrix(ROWS))
        self.layers = nn.ModuleList(QuantizedLinear(each, None, True) for each in matrices)

    def forward(self, tokens, options):
        look_up = torch.ops.quantized_decomposed.embedding_4bit.dtype
        rows = look_up(self.table, self.scales, None, -8, 7, tokens, dtype=torch.float32)
        hidden = self.layers[0](rows.sum(1))
        return self.layers[1](hidden) + self.layers[2](hidden)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A file that can share its table, and one that cannot. The prompt cache adds a segment."""
    paths = [tmp_path_factory.mktemp("tied") / name for name in ("once.pte", "twice.pte")]
    for path, differs in zip(paths, (False, True), strict=True):
        model = PromptCache(Tied(differs), 16, CHUNK)
        with torch.no_grad():
            lowering.save(lowering.delegate_to_xnnpack(lowering.trace(model, CHUNK, {})), path)
    return paths


def test_the_shared_table_is_stored_and_counted_once(files):
    once, twice = (read_contents(path)["bytes"] for path in files)
    saved = files[1].stat().st_size - files[0].stat().st_size
    assert saved == pytest.approx(TABLE_BYTES, abs=128)
    assert twice[TABLE] - once[TABLE] == TABLE_BYTES
    assert once[LINEARS] == twice[LINEARS]


def test_the_runtime_gives_the_same_logits_from_a_mapped_file_and_from_memory(files):
    once, twice = files
    (expected,) = upstream.load_module(str(twice), trace=False).forward(CALL)
    content = once.read_bytes()
    mapped = upstream.load_module(str(once), trace=False)
    in_memory = upstream.runtime()._load_for_executorch_from_buffer(content)
    assert expected.std() > 1
    for module in (mapped, in_memory):
        assert torch.equal(module.forward(CALL)[0], expected)


def test_the_segments_stay_sorted_and_aligned_and_upstream_reads_them(files):
    with files[0].open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as pte:
        starts = [segment.start for segment in upstream.SegmentTable(pte).segments()]
    assert starts == sorted(starts)
    assert not [start for start in starts if start % 16]
    once, twice = (deserialize_pte_binary(path.read_bytes()) for path in files)
    assert once.named_data == twice.named_data
    assert once.mutable_data == twice.mutable_data
    assert once.program.backend_delegate_data == twice.program.backend_delegate_data
