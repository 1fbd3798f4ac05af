"""From a token's name to the bytes that it spells."""

from edgespec.text.contract import ALPHABET, FALLBACK_BYTE
from edgespec.text.fallback.components import Component, Unsupported, flatten
from edgespec.text.fallback.words import prepend_scheme


class Decoder:
    def __init__(self, stage: Component | None) -> None:
        if stage is None:
            raise Unsupported("a tokenizer with no decoder")
        self.byte_level = self._byte_fallback = self._drops_opening_marks = fused = False
        self._replacements: list[tuple[str, str]] = []
        self._opening_spaces = 0
        for step in flatten(stage, "decoders"):
            match step:
                case {"type": "ByteLevel"}:
                    self.byte_level = True
                case {"type": "ByteFallback"}:
                    self._byte_fallback = True
                case {"type": "Fuse"}:
                    fused = True
                case {"type": "Replace", "pattern": {"String": str(old)}, "content": str(new)}:
                    self._replacements.append((old, new))
                case {"type": "Metaspace", "replacement": str(mark)}:
                    self._replacements.append((mark, " "))
                    self._drops_opening_marks = prepend_scheme(step) != "never"
                case {"type": "Strip", "content": " ", "start": int(count), "stop": 0} if fused:
                    self._opening_spaces = count
                case _:
                    raise Unsupported(f"the decoder {step['type']}")

    def spell(self, name: str) -> bytes:
        if self.byte_level and all(letter in ALPHABET for letter in name):
            return bytes(ALPHABET[letter] for letter in name)
        if self._byte_fallback and (byte := FALLBACK_BYTE.fullmatch(name)):
            return bytes.fromhex(byte[1])
        for old, new in self._replacements:
            name = name.replace(old, new)
        return name.encode(errors="replace")

    def opening(self, piece: bytes) -> bytes:
        """A document's first piece, without the space that encoding put before it."""
        spaces = len(piece) - len(piece.lstrip(b" "))
        return piece[spaces if self._drops_opening_marks else min(spaces, self._opening_spaces) :]
