"""A phone for the bridge, over a plain folder or file. As a script, prints its first tokens."""

import os
import platform
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

ABSENT_ON_ANDROID = (
    *("onnxruntime", "tokenizers", "onnx", "onnx_ir", "safetensors", "ml_dtypes", "gguf"),
    *("huggingface_hub", "llguidance", "llama_cpp", "torch", "transformers", "typer"),
)
_QUESTION = "Why is the sky blue?"
_TOKENS = 12


@dataclass
class DeskPhone:
    picked: Path
    memory: int = 1 << 40
    chat: list[str] = field(default_factory=list)
    thought: list[str] = field(default_factory=list)
    speed: str = ""
    status: str = ""

    def freeMemory(self) -> int:
        return self.memory

    def openPicked(self, name: str) -> int:
        path = self.picked / name
        return os.open(path, os.O_RDONLY) if path.is_file() else -1

    def openPickedFile(self) -> int:
        return self.openPicked("")

    def appendThought(self, text: str) -> None:
        self.thought.append(text)

    def appendChat(self, text: str) -> None:
        self.chat.append(text)

    def showSpeed(self, text: str) -> None:
        self.speed = text

    def showStatus(self, text: str) -> None:
        self.status = text


def imitate_android() -> None:
    """Call this before importing edgespec."""
    sys.modules.update(dict.fromkeys(ABSENT_ON_ANDROID))  # type: ignore[arg-type]
    sys.executable = "/system/bin/app_process64"


def main(picked: Path) -> None:
    imitate_android()
    from edgespec_app.bridge import Bridge

    from edgespec.backends.native.extension import chosen_kernels

    print(f"{platform.machine()}, {chosen_kernels()} kernels", file=sys.stderr)
    phone = DeskPhone(picked)
    with tempfile.TemporaryDirectory() as home:
        bridge = Bridge(home, phone, _TOKENS)
        if not (bridge.import_gguf() if picked.is_file() else bridge.import_bundle()):
            sys.exit(phone.status)
        for speculate in (True, False):
            bridge.new_chat()
            if not bridge.send(_QUESTION, speculate) or not (answer := bridge.conversation.last):
                sys.exit(phone.status)
            print(f"speculate={speculate}", answer.tokens, ascii(answer.text), flush=True)
        bridge.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
