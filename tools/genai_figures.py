"""Stock onnxruntime-genai on several folders of one model: speed, in turns, and KL.

python tools/genai_figures.py CHECKPOINT PROMPTS COUNT TOKENS FOLDER ...

KL is from the checkpoint in float32, over the first folder's greedy answers. An answer that a
model chose suits it a little, so put first the folder that should get the benefit.
"""

import json
import sys
from collections import defaultdict
from time import perf_counter

import numpy as np
import onnxruntime_genai as genai
import torch
import transformers

from edgespec.backends.top import log_softmax
from edgespec.device import default_threads
from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.prompts import even_sample, read_prompts
from edgespec.report.peers.contract import wait_until_idle


def load(folder: str) -> genai.Model:
    config, session = genai.Config(folder), {"intra_op_num_threads": default_threads()}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": session}}}))
    return genai.Model(config)


def started(model: genai.Model, tokens: list[int], length: int) -> genai.Generator:
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(do_sample=False, max_length=length)
    (generator := genai.Generator(model, parameters)).append_tokens(np.array(tokens, np.int32))
    return generator


def answer(model: genai.Model, prompt: list[int], count: int) -> tuple[list[int], list[float]]:
    wait_until_idle()
    start = perf_counter()
    (generator := started(model, prompt, len(prompt) + count)).generate_next_token()
    first, steps = perf_counter(), 0
    while not generator.is_done():
        generator.generate_next_token()
        steps += 1
    return generator.get_sequence(0).tolist(), [
        len(prompt),
        first - start,
        steps,
        perf_counter() - first,
    ]


def main(checkpoint: str, path: str, count: str, tokens: str, *folders: str) -> None:
    codec, models = open_checkpoint(checkpoint).codec, {each: load(each) for each in folders}
    prompts = [codec.encode_prompt(p.messages) for p in even_sample(read_prompts(path), int(count))]
    times, texts, losses = defaultdict(list), [], defaultdict(list)
    for model in models.values():
        answer(model, codec.encode_prompt("Hello"), 4)
    for turn, prompt in enumerate(prompts):
        for folder in folders[:: -1 if turn % 2 else 1]:
            text, timing = answer(models[folder], prompt, int(tokens))
            times[folder].append(timing)
            texts += [text] * (folder == folders[0])
    reference = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    for prompt, text in zip(prompts, texts, strict=True):
        with torch.no_grad():
            wanted = log_softmax(
                reference(torch.tensor([text])).logits[0, len(prompt) - 1 :].numpy()
            )
        for folder, model in models.items():
            logits = started(model, text, len(text) + 1).get_output("logits")[0, len(prompt) - 1 :]
            losses[folder] += (np.exp(wanted) * (wanted - log_softmax(logits))).sum(1).tolist()
    for folder in folders:
        read, reading, written, writing = np.sum(times[folder], axis=0)
        print(f"{folder}: prefill {read / reading:.1f}, decoding {written / writing:.2f},", end=" ")
        print(f"KL {np.mean(losses[folder]):.4f} over {len(losses[folder])} tokens")


if __name__ == "__main__":
    main(*sys.argv[1:])
