"""The importance matrix that llama.cpp's quantiser is given."""

import gguf
import numpy as np
import pytest
import tiny_hybrids
from tiny_hybrids import TOKENS
from tiny_models import write_tiny_checkpoint

from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.gguf.convert.model import write_gguf
from edgespec.progress import silent
from edgespec.report.peers.contract import PeerSetup
from edgespec.report.peers.gguf_files import calibrated_gguf_file, gguf_file
from edgespec.report.peers.importance import importance_matrix, mean_squares


def matrices(path):
    return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}


def test_it_holds_the_mean_squares_that_transformers_sees(tiny_source):
    import torch
    import transformers

    model, seen = transformers.AutoModelForCausalLM.from_pretrained(tiny_source), {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            rows = seen[f"{names.get_name(name)}.weight"] = []
            module.register_forward_pre_hook(lambda _, given, rows=rows: rows.append(given[0][0]))
    sequences = [TOKENS[:40], TOKENS[40:50]]
    with torch.no_grad():
        for tokens in sequences:
            model(torch.tensor([tokens]))
    found = mean_squares(open_checkpoint(tiny_source), sequences, lambda share: None)
    assert found.keys() == seen.keys()
    for name, rows in seen.items():
        np.testing.assert_allclose(found[name], torch.cat(rows).square().mean(0), rtol=1e-3)


@pytest.mark.parametrize("family", ["qwen3.5 experts", "lfm2", "gemma4"])
def test_each_vector_has_the_size_that_llama_cpp_demands(family, tmp_path):
    checkpoint = open_checkpoint(tiny_hybrids.write(tmp_path / "in", family))
    write_gguf(checkpoint, tmp_path / "a.gguf", needs_tokenizer=False)
    shapes = {t.name: t.data.shape for t in gguf.GGUFReader(tmp_path / "a.gguf").tensors}
    found = mean_squares(checkpoint, [TOKENS[:8]], lambda share: None)
    assert len(found) >= 4 * len(checkpoint.architecture.layers)
    for name, squares in found.items():
        *experts, _, columns = shapes[name]
        assert squares.shape == (np.prod(experts) * columns,), name


def test_llama_cpp_rounds_the_important_inputs_better(tmp_path):
    pytest.importorskip("llama_cpp")
    checkpoint = open_checkpoint(write_tiny_checkpoint(tmp_path / "in"))
    setup = PeerSetup(checkpoint.name, None, "f16", 1, 64, (), tmp_path / "peers")
    exact, plain = (matrices(gguf_file(checkpoint, kind, setup)) for kind in ("F16", "Q4_0"))
    weighted = matrices(calibrated_gguf_file(checkpoint, "Q4_0", setup, silent))
    stages = []
    importance = importance_matrix(checkpoint, setup.cache, lambda stage, _: stages.append(stage))
    assert len(importance) == 14 and not stages  # it was kept
    for name, squares in importance.items():
        errors = [
            (np.square(each[name] - exact[name]) @ squares).sum() for each in (weighted, plain)
        ]
        assert errors[0] < 0.95 * errors[1], name
