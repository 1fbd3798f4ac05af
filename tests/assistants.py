"""Tiny models that think and call tools in several styles, and a way to script their words."""

import json

from tiny_models import edit_json, write_tiny_checkpoint

from edgespec.runtime.sampling import Sampler

# As SmolLM3's does, it shows the tools and passes over earlier calls.
TAGGED = (
    "{% for tool in tools or [] %}<tool_call>{{ tool.function.name }}</tool_call>{% endfor %}"
    "{{ mood }}{{ reasoning_effort }}{% for m in messages %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% elif opened %}<think>{% endif %}{% endif %}"
)
BARE = TAGGED.replace("<tool_call>", "").replace("</tool_call>", "")
HARMONY = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}{% for m in messages %}"
    "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
STYLES = {
    "tags": (TAGGED, ["<think>", "</think>", "<tool_call>", "</tool_call>"]),
    "pieces": (TAGGED, []),
    "bare": (BARE, ["<think>", "</think>"]),
    "harmony": (HARMONY, ["<|start|>", "<|message|>", "<|end|>", "<|channel|>", "<|constrain|>"]),
}
GEMMA = TAGGED.replace("<tool_call>", "<|tool_call>").replace("</tool_call>", "<tool_call|>")
GEMMA = GEMMA.replace("<think>", "<|channel>thought").replace("</think>", "<channel|>")
_MORE_STYLES = {"gemma": (GEMMA, ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"])}


def write_assistant(folder, style="tags"):
    write_tiny_checkpoint(folder, vocab_size=352, max_position_embeddings=2048)
    template, tags = (STYLES | _MORE_STYLES)[style]
    (folder / "chat_template.jinja").write_text(template)
    first = len(json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"])
    added = {id: {"content": tag, "special": True} for id, tag in enumerate(tags, first)}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    return folder


def speak(monkeypatch, model, reply):
    """The model then says `reply`, or `reply(prompt's text)`, wherever its rules allow.

    Returns the prompts that it gets.
    """
    tokenizer, prompts = model.codec.tokenizer, []

    class Scripted(Sampler):
        def __init__(self, settings, prompt, guide):
            super().__init__(settings, prompt, guide)
            prompts.append(b"".join(map(tokenizer.token_bytes, prompt)).decode())
            text = reply(prompts[-1]) if callable(reply) else reply
            self.script = tokenizer.encode(text, False)

        def choose(self, logits, *near_ties):
            logits = logits.copy()
            logits[model.stop_tokens[0]] += 100
            logits[self.script[:1]] += 300
            return super().choose(logits, *near_ties)

        def advance(self, token):
            super().advance(token)
            del self.script[: self.script[:1] == [token]]

    monkeypatch.setattr("edgespec.runtime.answer.Sampler", Scripted)
    return prompts


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
