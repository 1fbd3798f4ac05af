"""Which GGUF file a tag picks."""

import pytest

from edgespec.errors import EdgespecError
from edgespec.names.tags import choose, gguf_models, tag_of

SPLIT = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
FILES = [
    *("README.md", "mmproj-F16.gguf", "mtp-m-Q4_K_M.gguf", "imatrix.gguf", "m-BF16.gguf"),
    *("m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q2_K_XL.gguf", "m_iq4_xs.gguf", "m.Q4_0_4_4.gguf"),
    *("a-Q5_0.gguf", "b-Q5_0.gguf", "m-Q6_K-00001-of-00002.gguf", "m-small.gguf", *SPLIT),
    *("m-q3_k.gguf", "m-q3_k-00001-of-00002.gguf", "m-q3_k-00002-of-00002.gguf"),
]


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        (None, ["m-Q4_K_M.gguf"]),
        ("latest", ["m-Q4_K_M.gguf"]),
        ("q4_k_m", ["m-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        ("Q2_K_XL", ["m-UD-Q2_K_XL.gguf"]),
        ("IQ4_XS", ["m_iq4_xs.gguf"]),
        ("small", ["m-small.gguf"]),
        ("B-Q5_0.gguf", ["b-Q5_0.gguf"]),
        ("Q3_K", ["m-q3_k.gguf"]),
        ("Q8_0", SPLIT),
        ("m-Q8_0-00001-of-00002.gguf", SPLIT),
    ],
)
def test_a_tag_picks_one_model(tag, files):
    assert choose(FILES, tag, "a/b") == files


@pytest.mark.parametrize(
    ("tag", "message"),
    [
        *((tag, f"no {tag}. Its tags are BF16, IQ4_XS, ") for tag in ("Q4_K", "F16", "Q4_0")),
        ("Q5_0", "several files .* a-Q5_0.gguf, b-Q5_0.gguf"),
        ("Q6_K", "lacks m-Q6_K-00002-of-00002.gguf"),
    ],
)
def test_a_tag_that_picks_no_whole_model_is_refused(tag, message):
    with pytest.raises(EdgespecError, match=message):
        choose(FILES, tag, "a/b")


def test_each_listed_tag_picks_its_file():
    files = [*FILES, "m-Q6_K-00002-of-00002.gguf"]
    for file in gguf_models(files):
        assert choose(files, tag_of(file, files), "a/b")[0] == file
