"""What a checkpoint's list of files shows, in a folder or on the hub, before any is read."""

import re
from collections.abc import Collection

from edgespec.errors import EdgespecError

SINGLE_NAME = "model.safetensors"
INDEX_NAME = "model.safetensors.index.json"

_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
_QUANTISED = ("quantize_config.json", "quant_config.json", "quantization_config.json")
_SLOW_TOKENIZERS = ("vocab.json", "tokenizer.model")


def check_listing(names: Collection[str], where: object) -> None:
    """Refuse what cannot be exported, or would be exported as some other model."""
    if adapter := next((name for name in _ADAPTERS if name in names), None):
        raise adapter_refusal(f"{where} holds {adapter},")
    if quantised := next((name for name in _QUANTISED if name in names), None):
        raise quantised_refusal(f"{where} holds {quantised}")
    if "config.json" not in names:
        raise EdgespecError(f"{where}/config.json is missing")
    check_weight_files(names, where)
    if "tokenizer.json" in names:
        return
    if older := next((name for name in _SLOW_TOKENIZERS if name in names), None):
        raise EdgespecError(
            f"{where} has {older}, but no tokenizer.json. To convert it, in a local copy, run "
            "transformers' AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
        )
    raise EdgespecError(f"{where}/tokenizer.json is missing")


def check_weight_files(names: Collection[str], where: object) -> None:
    if SINGLE_NAME in names and (shards := sorted(filter(_SHARD.fullmatch, names))):
        raise two_models_refusal(where, shards[0], INDEX_NAME in names)
    if SINGLE_NAME not in names and INDEX_NAME not in names:
        raise EdgespecError(
            f"{where} has neither {SINGLE_NAME} nor {INDEX_NAME}; "
            "pickled weights (.bin, .pth) are not read"
        )


def adapter_refusal(evidence: str) -> EdgespecError:
    return EdgespecError(
        f"{evidence} a PEFT adapter. Name its base model as the model, and with --lora a folder "
        "that holds only the adapter"
    )


def quantised_refusal(evidence: str) -> EdgespecError:
    return EdgespecError(
        f"{evidence}, so it is already quantised, as by GPTQ or AWQ: "
        "export from the original bfloat16, float16 or float32 weights"
    )


def two_models_refusal(where: object, shard: str, indexed: bool) -> EdgespecError:
    return EdgespecError(
        f"{where} has both {SINGLE_NAME} and shards such as {shard}"
        f"{f', listed in {INDEX_NAME}' if indexed else ''}, which may be different weights: "
        "remove the older"
    )
