"""OpenAI's completions of plain text."""

from edgespec.runtime.model import Model
from edgespec.runtime.results import Chunk
from edgespec.server import jobs
from edgespec.server.bodies import Body, checked, field
from edgespec.server.protocols.chat import Choices, TopCount
from edgespec.server.replies import ChoicesReply, finite
from edgespec.text.stream import TextStream


def _read_job(body: Body, model: Model) -> jobs.Job:
    prompt = body.get("prompt")
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]  # a batch of one
    prompt = checked("prompt", prompt, str | list[int])
    keywords = jobs.sampling_keywords(body, model, max_tokens=16)
    keywords.update(raw=True, logprobs=field(body, "logprobs", TopCount))
    return jobs.Job(
        prompt, keywords, field(body, "stream", bool, False), field(body, "n", Choices, 1)
    )


class CompletionReply(ChoicesReply):
    id_prefix, whole_kind, event_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: Model, body: Body) -> None:
        super().__init__(model, job := _read_job(body, model), body)
        tokenizer = model.codec.tokenizer
        self._spellers = [TextStream(tokenizer, continuation=True) for _ in range(job.choices)]
        self._offsets = [len(job.prompt) if isinstance(job.prompt, str) else 0] * job.choices

    def _event_choice(self, choice: int, chunk: Chunk) -> Body:
        reason = None if chunk.result is None else chunk.result.finish_reason
        return {
            "text": chunk.text,
            "logprobs": self._logprobs(choice, chunk),
            "finish_reason": reason,
        }

    def _logprobs(self, choice: int, chunk: Chunk) -> Body | None:
        if chunk.logprobs is None:
            return None
        entries, offsets = self._without_end(chunk.logprobs), []
        for entry in entries:
            offsets.append(self._offsets[choice])
            self._offsets[choice] += len(self._spellers[choice].push(entry.token))
        return {
            "tokens": [self._spelling(entry.token) for entry in entries],
            "token_logprobs": [finite(entry.logprob) for entry in entries],
            "top_logprobs": [
                {self._spelling(token): finite(logprob) for token, logprob in entry.top}
                for entry in entries
            ],
            "text_offset": offsets,
        }
