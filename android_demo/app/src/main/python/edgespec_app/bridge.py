"""Everything that the app's buttons do. A failure is shown as a status, and returns False."""

import contextlib
import logging
import shutil
import threading
from collections.abc import Callable
from pathlib import Path

import edgespec
from edgespec import Chunk, EdgespecError, Model
from edgespec.progress import Progress
from edgespec_app.conversation import Conversation
from edgespec_app.footprint import check_room, of_folder
from edgespec_app.importing import copy_bundle, copy_gguf
from edgespec_app.phone import Phone, Stopped
from edgespec_app.reporting import report_page

REPORT_NAME = "edgespec-report.html"
_MAX_TOKENS = 512
_REPORT_PROMPTS = 6
_REPORT_TOKENS = 64


class Bridge:
    """One call at a time, off the interface's thread. Only `stop` may come from another."""

    def __init__(self, home: str, phone: Phone, max_tokens: int = _MAX_TOKENS) -> None:
        self._home, self._phone, self._max_tokens = Path(home), phone, max_tokens
        self._folder = self._home / "bundle"
        self._stop = threading.Event()
        self._model: Model | None = None
        self.conversation = Conversation(self._stop, max_tokens)

    def start(self) -> bool:
        return self._attempt(lambda: f"{self._loaded().name} is ready.")

    def import_bundle(self) -> bool:
        return self._attempt(lambda: self._import(copy_bundle))

    def import_gguf(self) -> bool:
        return self._attempt(lambda: self._import(copy_gguf))

    def send(self, text: str, speculate: bool, think: bool = True) -> bool:
        return self._attempt(lambda: self._send(text, speculate, think))

    def compare(self) -> bool:
        return self._attempt(self._compare)

    def write_report(self, prompts: int = _REPORT_PROMPTS, tokens: int = _REPORT_TOKENS) -> bool:
        return self._attempt(lambda: self._write_report(prompts, tokens))

    def new_chat(self) -> bool:
        self.conversation = Conversation(self._stop, self._max_tokens)
        self._phone.showSpeed(self.conversation.speed_line)
        return True

    def stop(self) -> None:
        self._stop.set()

    def close(self) -> None:
        if self._model:
            self._model.close()
            self._model = None

    def _attempt(self, action: Callable[[], str]) -> bool:
        self._stop.clear()
        succeeded = False
        try:
            status, succeeded = action(), True
        except Stopped:
            status = "Stopped."
        except (EdgespecError, OSError) as error:
            status = str(error)
        except MemoryError:
            status = "The phone ran out of memory."
        except Exception as error:  # it would end the app
            logging.getLogger("edgespec").exception("unexpected failure")
            status = f"Unexpected failure: {error!r}"
        self._phone.showSpeed(self.conversation.speed_line)
        self._phone.showStatus(status)
        return succeeded

    def _require_model(self) -> None:
        if not self._folder.exists():
            raise EdgespecError("Import a bundle or a GGUF file to begin.")

    def _loaded(self) -> Model:
        self._require_model()
        self._model = self._model or self._load(self._folder)
        return self._model

    def _load(self, folder: Path) -> Model:
        footprint = of_folder(folder)
        check_room(footprint.name, footprint.needed, self._phone.freeMemory())
        self._phone.showStatus(f"Loading {footprint.name}")
        return edgespec.load(folder, backend="native", context=footprint.context)

    def _import(self, copy: Callable[[Phone, Path, Progress], None]) -> str:
        self.close()  # its memory counts as free for the newcomer
        incoming = self._home / "incoming"
        shutil.rmtree(incoming, ignore_errors=True)
        incoming.mkdir(parents=True)
        try:
            copy(self._phone, incoming, self._progress)
            self._load(incoming).close()  # the old model goes only for one that works
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(self._folder)
            incoming.rename(self._folder)
        finally:
            shutil.rmtree(incoming, ignore_errors=True)
        self.new_chat()
        return f"{self._loaded().name} is ready."

    def _send(self, text: str, speculate: bool, think: bool) -> str:
        model = self._loaded()
        self._phone.showStatus("Answering")
        result = self.conversation.ask(model, text, speculate, think, self._show)
        cut = " The answer was cut short." if result.finish_reason == "length" else ""
        return f"{len(result.tokens)} tokens, {result.stats.accepted} of them drafted.{cut}"

    def _show(self, chunk: Chunk) -> None:
        if chunk.reasoning:
            self._phone.appendThought(chunk.reasoning)
        if chunk.answer:
            self._phone.appendChat(chunk.answer)

    def _compare(self) -> str:
        model = self._loaded()
        self._phone.showStatus("Answering again, without and with speculation")
        plain, fast = self.conversation.compare(model)
        if self._stop.is_set():
            raise Stopped
        if not plain.stats.tokens_per_second:
            return "The answer is too short to time."
        ratio = fast.stats.tokens_per_second / plain.stats.tokens_per_second
        verdict = "the same" if plain.tokens == fast.tokens else "different"
        return f"Speculation ran at {ratio:.2f} times the plain speed, with {verdict} tokens."

    def _write_report(self, prompts: int, tokens: int) -> str:
        self._require_model()
        self.close()  # the benchmark opens its own
        page = report_page(self._folder, self._phone.freeMemory(), prompts, tokens, self._progress)
        (self._home / REPORT_NAME).write_text(page, encoding="utf-8")
        return "The report is ready."

    def _progress(self, stage: str, share: float) -> None:
        if self._stop.is_set():
            raise Stopped
        self._phone.showStatus(f"{stage}: {share:.0%}")
