"""A chat with one model, and its speeds with speculation on and off."""

import threading
from collections.abc import Callable

from edgespec import Chunk, EdgespecError, Model, Result
from edgespec.text.codec import Messages, latest_turns


class Conversation:
    def __init__(self, stop: threading.Event, max_tokens: int) -> None:
        self._stop, self._max_tokens = stop, max_tokens
        self._messages: Messages = []
        self._speeds: dict[bool, float] = {}
        self._think = True
        self.last: Result | None = None

    @property
    def speed_line(self) -> str:
        on, off = (
            f"{self._speeds[setting]:.1f} tokens/s" if setting in self._speeds else "not measured"
            for setting in (True, False)
        )
        return f"Speculation on: {on} · off: {off}"

    def ask(
        self, model: Model, text: str, speculate: bool, think: bool, show: Callable[[Chunk], None]
    ) -> Result:
        self._think = think
        messages = self._fitting(model, [*self._messages, {"role": "user", "content": text}])
        self.last = self._answer(model, messages, speculate, show)
        self._messages = [*messages, {"role": "assistant", "content": self.last.answer}]
        return self.last

    def compare(self, model: Model) -> tuple[Result, Result]:
        """The last question's answer again: plain, then speculative."""
        if not self._messages:
            raise EdgespecError("Ask something first.")
        results = []
        for speculate in (False, True):
            model.reset()  # or the drafters would recite the answer that they have just seen
            results.append(self._answer(model, self._messages[:-1], speculate, lambda _: None))
        return results[0], results[1]

    def _answer(
        self, model: Model, messages: Messages, speculate: bool, show: Callable[[Chunk], None]
    ) -> Result:
        setting, thinks = "auto" if speculate else "off", model.codec.markers.thinks
        for chunk in model.stream(
            messages,
            speculate=setting,
            max_tokens=self._max_tokens,
            cancel=self._stop,
            thinking=self._think if thinks else None,
            # Half, so that the answer has room too.
            thinking_budget=self._max_tokens // 2 if thinks and self._think else None,
        ):
            show(chunk)
        assert chunk.result
        if chunk.result.stats.generated_tokens > 1:
            self._speeds[speculate] = chunk.result.stats.tokens_per_second
        return chunk.result

    def _fitting(self, model: Model, messages: Messages) -> Messages:
        """Without the oldest exchanges, where they leave no room for an answer."""
        room = model.context - min(self._max_tokens, model.context // 2)
        return latest_turns(model.codec, [], messages, room)
