"""The routes that only count or spell tokens. They take llama.cpp's and vLLM's fields."""

from edgespec.errors import UsageError
from edgespec.runtime.model import Model
from edgespec.runtime.settings import Settings
from edgespec.server.bodies import Body, checked, field
from edgespec.server.jobs import Job
from edgespec.server.protocols import chat, messages

MAX_TOKENS = 1 << 18  # or the context, if that is more. Tokenizers take much memory


def tokenize(model: Model, body: Body) -> Body:
    if "messages" in body:
        tokens = _encoded(model, chat.read_job(body, model))
    elif (text := field(body, "content", str, field(body, "prompt", str))) is None:
        raise UsageError("give content, prompt or messages")
    elif field(
        body, "add_special", bool, field(body, "add_special_tokens", bool, "prompt" in body)
    ):
        tokens = _encoded(model, Job(text, {"raw": True}, False)) if text else []
    else:
        model.codec.check_size(text, _most(model))
        tokens = model.codec.tokenizer.encode(text, False)
    answer = {"tokens": tokens, "count": len(tokens), "max_model_len": model.context}
    if field(body, "with_pieces", bool):
        pieces = (model.codec.tokenizer.token_bytes(t).decode(errors="replace") for t in tokens)
        answer["tokens"] = [{"id": t, "piece": p} for t, p in zip(tokens, pieces, strict=True)]
    return answer


def detokenize(model: Model, body: Body) -> Body:
    if len(tokens := checked("tokens", body.get("tokens"), list[int])) > _most(model):
        raise UsageError(f"there are {len(tokens):,} tokens; the most is {_most(model):,}")
    return dict.fromkeys(("content", "prompt"), model.detokenize(tokens))


def count_tokens(model: Model, body: Body) -> Body:
    return {"input_tokens": len(_encoded(model, messages.read_job(body, model)))}


def _encoded(model: Model, job: Job) -> list[int]:
    return model.requests.encode(job.prompt, Settings(**job.keywords), _most(model))


def _most(model: Model) -> int:
    return max(MAX_TOKENS, model.context)
