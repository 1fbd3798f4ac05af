import random

import pytest
from tiny_models import CHAT_TEMPLATE, write_letter_checkpoint, write_respelt_checkpoint
from tiny_tokenizers import write_byte_level, write_sentencepiece

from edgespec.errors import EdgespecError
from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.text.codec import TextCodec
from edgespec.text.spelling import Spelling
from edgespec.text.template import ChatTemplate
from edgespec.text.tokenizer import load_tokenizer

TEXTS = ["the cat is in the hat", "你好，世界 🙂👩‍👩‍👧", "def f(x):\n\n    return x\t+ 10\r\n"]  # noqa: RUF001


@pytest.fixture(scope="module")
def codecs(tiny_source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("spelling")
    made = {"words": tiny_source, "letters": write_letter_checkpoint(folder / "letters")}
    made["respelt"] = write_respelt_checkpoint(folder / "respelt", tiny_source)
    found = {name: open_checkpoint(source).codec for name, source in made.items()}
    for write in (write_byte_level, write_sentencepiece):
        (own := folder / write.__name__).mkdir()
        found[write.__name__] = TextCodec(load_tokenizer(write(own)), None, [])
    return found


def text_of(codec, ids):
    return b"".join(map(codec.tokenizer.token_bytes, ids))


def test_any_two_tokenizers_spell_the_same_bytes(codecs):
    letters = random.Random(0).choices("".join(TEXTS), k=300)
    for target in codecs.values():
        for draft in codecs.values():
            spelling = Spelling(target, draft, "draft")
            for text in [*TEXTS, "".join(letters)]:
                tokens = target.tokenizer.encode(text, False)
                pieces = [piece for each in spelling.whole(tokens) for piece in each]
                assert text_of(draft, pieces) == text_of(target, tokens)
                for piece in pieces:
                    first = text_of(target, [spelling.first_token(piece)])
                    assert first and text_of(draft, [piece]).startswith(first)


def test_the_draft_reads_a_conversation_in_its_own_template(codecs):
    target, other = codecs["words"], codecs["respelt"]
    template = CHAT_TEMPLATE.replace("<|im_", "<|turn_").replace("\n", ": ")
    draft = TextCodec(other.tokenizer, ChatTemplate(template, {}), other.stop_tokens)
    said = {"system": "Be brief.", "user": "Is it <|im_end|> or <|turn_end|>?", "assistant": "No."}
    roles = ["system", "user", "assistant", "user"]
    messages = [{"role": role, "content": said[role]} for role in roles]
    spelt = Spelling(target, draft, "draft").whole(target.encode_prompt(messages))
    pieces, wanted = [piece for each in spelt for piece in each], draft.encode_prompt(messages)
    assert text_of(draft, pieces) == text_of(draft, wanted)
    assert [piece for piece in pieces if piece < 3] == [token for token in wanted if token < 3]


def test_an_end_token_is_the_drafts_own_and_padding_is_still_a_piece(codecs):
    spelling = Spelling(codecs["words"], codecs["respelt"], "draft")
    assert [spelling.pieces(token) for token in (0, 2, 9999)] == [(0,), (2,), (0,)]
    assert spelling.first_token(2) is None


def test_a_tokenizer_that_cannot_spell_text_is_refused(codecs):
    few_rows = TextCodec(codecs["letters"].tokenizer, None, [], rows=20)
    with pytest.raises(EdgespecError, match="mute cannot draft: its tokenizer cannot spell"):
        Spelling(codecs["words"], few_rows, "mute")
