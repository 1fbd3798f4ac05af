"""EAGLE-3 heads with random weights, against the method's arithmetic written out in torch."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import save_file
from scripted import make_speculation_cheap
from tiny_models import (
    VOCABULARY,
    edit_json,
    edit_weights,
    quick_recipe,
    write_bundle,
    write_tiny_checkpoint,
)
from transformers.models.llama import modeling_llama as llama

import edgespec
from edgespec.export.pipeline import export_bundle
from edgespec.runtime.sequence import KEPT_STATES
from edgespec.runtime.speculate.drafters.contract import Verdict
from edgespec.runtime.speculate.tree import root_of

LAYERS, ROWS, TAPS = 8, 96, "eagle_aux_hidden_state_layer_ids"
# The layer's prefix, its width, more settings, and the target's layers whose inputs it reads.
LAYOUTS = {
    "authors": ("midlayer.", 64, {}, (2, 4, 5)),
    "specforge": ("midlayer.", 96, {"eagle_config": {TAPS: [0, 2, 6]}}, (1, 3, 7)),
    "speculators": (
        "layers.0.",
        64,
        {TAPS: [1, 2, 6], "norm_before_residual": True, "norm_before_fc": True},
        (1, 2, 6),
    ),
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    source = write_tiny_checkpoint(folder / "source", num_hidden_layers=LAYERS)
    return source, write_bundle(source, folder / "bundle").folder


def write_head(folder, layout="authors"):
    """Its matrices are on the 4-bit grid, so that rounding them changes nothing."""
    prefix, hidden, settings, _ = LAYOUTS[layout]
    random = np.random.default_rng(1)

    def matrix(rows, columns, gain=1):
        levels = random.integers(-7, 8, (rows, columns)).astype(np.float32)
        levels[:, ::32] = -8
        return levels * gain / 64

    def norm(size):
        return random.normal(1, 0.2, size).astype(np.float32)

    shapes = {
        "q": (64, 2 * hidden),
        "k": (32, 2 * hidden),
        "v": (32, 2 * hidden),
        "o": (hidden, 64),
    }
    weights = {f"self_attn.{part}_proj": matrix(*shape) for part, shape in shapes.items()}
    shapes = {"gate": (128, hidden), "up": (128, hidden), "down": (hidden, 128)}
    weights |= {f"mlp.{part}_proj": matrix(*shape) for part, shape in shapes.items()}
    weights |= {
        n: norm(hidden) for n in ("input_layernorm", "hidden_norm", "post_attention_layernorm")
    }
    weights = {prefix + name: value for name, value in weights.items()}
    weights |= {
        "fc": matrix(hidden, 192, 0.25),
        "norm": norm(hidden),
        "lm_head": matrix(ROWS, hidden, 4),
    }
    weights |= {"embed_tokens": matrix(VOCABULARY, hidden)} if hidden != 64 else {}
    weights |= {"input_norm": norm(192)} if settings.get("norm_before_fc") else {}
    tokens = np.sort(random.choice(VOCABULARY, ROWS, replace=False))
    weights = {f"{name}.weight": value for name, value in weights.items()}
    weights |= {"d2t": tokens - np.arange(ROWS), "t2d": np.isin(np.arange(VOCABULARY), tokens)}
    layer = {"model_type": "llama", "hidden_size": hidden, "intermediate_size": 128, "head_dim": 16}
    layer |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 1}
    layer |= {"vocab_size": VOCABULARY, "rms_norm_eps": 1e-5, "rope_theta": 500.0}
    config = {"transformer_layer_config": layer} if layout == "speculators" else layer
    folder.mkdir()
    save_file(weights, folder / "model.safetensors")
    config = config | settings | {"draft_vocab_size": ROWS, "target_hidden_size": 64}
    (folder / "config.json").write_text(json.dumps(config))
    return {
        n.removeprefix(prefix).removesuffix(".weight"): torch.tensor(w) for n, w in weights.items()
    }, layer


@torch.no_grad()
def reference(source, layout, weights, layer, text, drafted, first=1):
    """By token, the log-probabilities after `text` and then `drafted`."""
    *_, settings, taps = LAYOUTS[layout]
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    inputs = model(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
    rope = llama.LlamaRotaryEmbedding(transformers.LlamaConfig(**layer))

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], weights[name], 1e-5)

    def project(x, name):
        return x @ weights[name].T

    def run(tokens, states):
        embedded = weights.get("embed_tokens", model.model.embed_tokens.weight)[tokens]
        x = torch.cat([norm(embedded, "input_layernorm"), norm(states, "hidden_norm")], 1)
        q, k, v = (
            project(x, f"self_attn.{p}_proj").view(1, len(x), -1, 16).transpose(1, 2) for p in "qkv"
        )
        q, k = llama.apply_rotary_pos_emb(q, k, *rope(x, torch.arange(len(x))[None]))
        mixed = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, enable_gqa=True
        )
        x = norm(states, "hidden_norm") if settings.get("norm_before_residual") else states
        x = x + project(mixed[0].transpose(0, 1).flatten(1), "self_attn.o_proj")
        y = norm(x, "post_attention_layernorm")
        gated = torch.nn.functional.silu(project(y, "mlp.gate_proj")) * project(y, "mlp.up_proj")
        return (x + project(gated, "mlp.down_proj"))[-1:]

    states = torch.cat([inputs[tap][0, first - 1 :] for tap in taps], 1)
    states = project(norm(states, "input_norm") if "input_norm" in weights else states, "fc")
    for depth in range(len(drafted) + 1):
        states = torch.cat([states, run(text[first:] + drafted[:depth], states)])
    logprobs = project(norm(states[-1], "norm"), "lm_head").log_softmax(0)
    return dict(zip((torch.arange(ROWS) + weights["d2t"]).tolist(), logprobs.tolist(), strict=True))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_head_computes_what_the_method_says(target, tmp_path, layout):
    head = write_head(tmp_path / "head", layout)
    with edgespec.load(target[1], tmp_path / "head") as model:
        model.speculation.draft.trim_head(0)
        sequence = model.scheduler.idle_sequence()
        draft = model.speculation.draft.for_sequence(sequence)

        def check(text, first=1):
            root = root_of(text)
            nodes = [root, root.child(9), root.child(5), root.child(5).child(6)]
            proposed = draft.propose(text, nodes[:2]) + draft.propose(text, nodes[2:])
            draft.end_proposal()
            for node, [(_, tokens, strengths)] in zip(nodes, proposed, strict=True):
                wanted = reference(target[0], layout, *head, text, node.path(), first)
                assert wanted[tokens[0]] > max(wanted.values()) - 0.1
                found = [5 * (strength - 1) for strength in strengths]
                assert found == pytest.approx([wanted[token] for token in tokens], abs=0.1)

        def begin(text):
            sequence.prefill(text[:-1])
            draft.begin(text, 0)
            while draft.backlog(text) > 8:
                draft.prefill(text)

        begin(text := list(range(10, 90)))
        check(text)
        sequence.forward([text[-1], 8, 7], [-1, 0, 0], 0)  # the target takes a tree's second branch
        sequence.commit([0, 2], [text[-1], 7])
        draft.observe(Verdict(text := [*text, 7, 3], [], [None] * 2, ([], [])))
        assert draft.backlog(text) == 1
        check(text)
        begin(text := [*text[:50], 4, 4, 4])  # an edit
        check(text)
        begin(text := list(range(3, 300)))  # more than the target keeps
        check(text, len(text) - KEPT_STATES)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "seed": 3}])
def test_a_head_changes_no_token(target, tmp_path, sampling):
    write_head(tmp_path / "head")
    prompts = ["Hello", "Hello there, " * 20, "Hello", "你好 🙂"]
    with make_speculation_cheap(edgespec.load(target[1], tmp_path / "head")) as model:
        budget = model.speculation.draft.budget
        budget.repays_prefill, budget.gain = lambda *_, **__: True, lambda doubt, _: doubt
        assert 0 < model.speculation.draft.head_rows < ROWS
        settings = {"max_tokens": 60, **sampling}
        plain = [model.generate(each, speculate="off", **settings).tokens for each in prompts]
        fast = [model.generate(each, speculate="draft", **settings) for each in prompts]
        fast += model.generate_many(prompts, speculate="draft", **settings)
    assert [each.tokens for each in fast] == 2 * plain
    assert all(each.stats.draft_passes for each in fast)
    assert sum(each.stats.drafted for each in fast) > 100


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"target_hidden_size": 128}, "a hidden size of 128, but source has 64"),
        ({"vocab_size": 640}, "a vocabulary of 640, but source has 320"),
        ({TAPS: [2, 16, 29]}, "layers: 29, but source has 8"),
        ({TAPS: [0, 1, 2]}, "out of range"),
        ({TAPS: [1, "2", 3]}, "whole numbers"),
        ({"num_hidden_layers": 2}, "has one"),
        ({"norm_output": True}, "norm_output is true"),
    ],
)
def test_another_models_head_is_refused_before_its_weights_are_read(
    target, tmp_path, settings, cause
):
    write_head(head := tmp_path / "head")
    edit_json(head / "config.json", **settings)
    (head / "model.safetensors").unlink()
    with pytest.raises(edgespec.EdgespecError, match=cause):
        edgespec.load(target[1], head)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda weights: weights.pop("d2t"), "lack d2t"),
        (lambda weights: weights.pop("fc.weight"), "lack fc.weight"),
        (lambda weights: weights.update(d2t=weights["d2t"] + 300), "distinct tokens"),
        (lambda weights: weights.update(d2t=weights["d2t"][1:]), "96 whole numbers"),
        (lambda weights: weights.update(extra=weights["d2t"]), "no use for extra"),
    ],
)
def test_a_damaged_head_is_refused(target, tmp_path, change, cause):
    write_head(head := tmp_path / "head")
    edit_weights(head, change)
    with pytest.raises(edgespec.EdgespecError, match=cause):
        edgespec.load(target[1], head)


def test_a_head_is_for_the_native_backend_and_for_no_export(target, tmp_path):
    write_head(head := tmp_path / "head")
    with pytest.raises(edgespec.EdgespecError, match="need the native backend"):
        edgespec.load(target[1], head, backend="onnx")
    with pytest.raises(edgespec.EdgespecError, match="no export holds"):
        export_bundle(quick_recipe(target[0], head), tmp_path / "out")
