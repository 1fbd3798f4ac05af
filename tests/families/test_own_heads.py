"""Qwen3.5's MTP layer and Gemma 4's assistant, with random weights, against transformers."""

import shutil

import pytest
import tiny_hybrids
import torch
import transformers
from commands import command
from gguf_files import rewrite
from safetensors.torch import load_file
from scripted import make_speculation_cheap
from tiny_models import FEW_PROMPTS, edit_json

import edgespec
from edgespec.errors import EdgespecError
from edgespec.runtime.speculate.tree import root_of

FLOATS = {"weights": "f16", "effort": "none"}


@pytest.fixture(scope="module")
def qwen(checkpoint, tmp_path_factory):
    return tiny_hybrids.add_mtp(
        shutil.copytree(checkpoint("qwen3.5"), tmp_path_factory.mktemp("mtp") / "qwen")
    )


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Transformers lets its assistant see further back than the window, so the text fits in it."""
    folder = tmp_path_factory.mktemp("assisted")
    tiny_hybrids.write_assistant(folder / "gemma-assistant", sliding_window=100)
    return tiny_hybrids.write(folder / "gemma", "gemma4", sliding_window=100)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


@torch.no_grad()
def by_mtp(folder, text, drafted):
    target, weights = load(folder), load_file(folder / "model.safetensors")
    config = tiny_hybrids.config_of("qwen3.5", num_hidden_layers=1, layer_types=["full_attention"])
    head = transformers.AutoModel.from_config(config).eval()
    head.load_state_dict({k[4:]: v for k, v in weights.items() if k.startswith("mtp.")}, False)

    def norm(x, name):
        weight = 1 + weights[f"mtp.pre_fc_norm_{name}.weight"]
        return torch.nn.functional.rms_norm(x, [64], weight, config.rms_norm_eps)

    states = target.model(torch.tensor([text[:-1]])).last_hidden_state
    for depth in range(len(drafted) + 1):
        embedded = target.model.embed_tokens(torch.tensor([text[1:] + drafted[:depth]]))
        both = torch.cat([norm(embedded, "embedding"), norm(states, "hidden")], -1)
        final = head(inputs_embeds=both @ weights["mtp.fc.weight"].T).last_hidden_state
        states = torch.cat([states, final[:, -1:]], 1)
    return target.lm_head(states[0, -1])


@torch.no_grad()
def by_assistant(folder, text, drafted):
    target, assistant = load(folder), load(f"{folder}-assistant")
    read = target.model(torch.tensor([text[:-1]]), return_shared_kv_states=True)
    state, position = read.last_hidden_state[:, -1:], torch.tensor([[len(text) - 1]])
    for token in [text[-1], *drafted]:
        both = torch.cat([target.model.embed_tokens(torch.tensor([[token]])), state], -1)
        out = assistant(
            inputs_embeds=both, position_ids=position, shared_kv_states=read.shared_kv_states
        )
        state = out.last_hidden_state
    return out.logits[0, -1]


def check_proposals(model, reference, tolerance):
    model.speculation.draft.trim_head(0)
    sequence = model.scheduler.idle_sequence()
    draft = model.speculation.draft.for_sequence(sequence)
    for text in (list(range(10, 75)), list(range(10, 90))):
        sequence.rewind(text[:-2])
        for part in sequence.passes(text[len(sequence.tokens) : -1]):
            sequence.append(part, 1)
        draft.begin(text, 0)
        while draft.backlog(text) > 8:
            draft.prefill(text)
        root = root_of(text)
        nodes = [root, root.child(9), root.child(5), root.child(5).child(6)]
        proposed = draft.propose(text, nodes[:2]) + draft.propose(text, nodes[2:])
        draft.end_proposal()
        for node, [(_, tokens, strengths)] in zip(nodes, proposed, strict=True):
            wanted = reference(text, node.path()).log_softmax(0)
            assert wanted[tokens[0]] > wanted.max() - tolerance
            found = [5 * (strength - 1) for strength in strengths]
            assert found == pytest.approx(wanted[tokens].tolist(), abs=tolerance)


@pytest.mark.parametrize("kind", ["onnx", "gguf"])
def test_mtp_goes_through_export_and_computes_what_its_layers_do(qwen, kind, tmp_path):
    with edgespec.load(
        edgespec.export_model(qwen, tmp_path / "out", format=kind, **FLOATS)
    ) as model:
        check_proposals(model, lambda text, drafted: by_mtp(qwen, text, drafted), 0.01)


def test_mtp_is_found_in_a_file_beside_the_model(qwen, checkpoint, tmp_path):
    whole, bare = (
        edgespec.export_model(source, tmp_path / name, format="gguf", **FLOATS) / "target.gguf"
        for name, source in (("whole", qwen), ("bare", checkpoint("qwen3.5")))
    )
    layers = tuple(f"blk.{layer}." for layer in range(4))
    rewrite(whole, bare.with_name("mtp-target.gguf"), without=layers)
    with edgespec.load(bare) as model:
        check_proposals(model, lambda text, drafted: by_mtp(qwen, text, drafted), 0.01)


@pytest.mark.slow
def test_calibration_keeps_the_state_that_mtp_reads(qwen, tmp_path):
    flags = {"calibration": FEW_PROMPTS, "tables_from_calibration": True}
    folder = edgespec.export_model(qwen, tmp_path / "out", **flags)
    with edgespec.load(folder) as model, edgespec.load(qwen, effort="none") as plain:
        norms = [each.source.tensors.read("norm", slice(0, 64))[0] for each in (model, plain)]
        assert norms[0].tolist() == norms[1].tolist()
        assert model.draft_source.facts.source.endswith("(MTP)")


def test_the_assistant_computes_what_transformers_does(gemma, tmp_path, monkeypatch):
    monkeypatch.setattr("edgespec.export.hf.assistant.PRECISION", "f16")
    folder = edgespec.export_model(gemma, tmp_path / "out", **FLOATS)
    with edgespec.load(folder, f"{gemma}-assistant") as model:
        check_proposals(model, lambda text, drafted: by_assistant(gemma, text, drafted), 0.01)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "seed": 3}])
@pytest.mark.parametrize(("which", "kv"), [("qwen", None), ("gemma", None), ("gemma", "int4")])
def test_a_models_own_head_is_used_with_no_flag_and_changes_no_token(request, which, kv, sampling):
    prompts = ["Hello", "Hello there, " * 20, "Hello", "你好 🙂"]
    with make_speculation_cheap(edgespec.load(request.getfixturevalue(which), kv=kv)) as model:
        budget = model.speculation.draft.budget
        budget.repays_prefill, budget.gain = lambda *_, **__: True, lambda doubt, _: doubt
        settings = {"max_tokens": 60, **sampling}
        plain = [model.generate(each, speculate="off", **settings).tokens for each in prompts]
        fast = [model.generate(each, **settings) for each in prompts]
        fast += model.generate_many(prompts, **settings)
    assert [each.tokens for each in fast] == 2 * plain
    assert sum(each.stats.draft_passes for each in fast) > 20
    assert sum(each.stats.drafted for each in fast) > 100


@pytest.mark.slow
@pytest.mark.parametrize("which", ["qwen", "gemma"])
def test_bench_measures_a_model_with_its_head(request, which, tmp_path):
    flags = "--prompts", FEW_PROMPTS, "--limit", 2, "--max-tokens", 6, "--threads", 1
    status, shown, errors = command("bench", request.getfixturevalue(which), *flags, cwd=tmp_path)
    assert status == 0 and ("(MTP)" in shown or "gemma-assistant" in shown), errors


def test_an_assistant_for_another_model_is_refused_if_named_and_else_passed_over(gemma, tmp_path):
    target = shutil.copytree(gemma, tmp_path / "gemma")
    head = shutil.copytree(f"{gemma}-assistant", tmp_path / "gemma-assistant")
    edit_json(head / "config.json", backbone_hidden_size=128)
    with pytest.raises(EdgespecError, match="a hidden size of 128"):
        edgespec.load(target, head)
    with edgespec.load(target) as model:
        assert model.draft_source is None
