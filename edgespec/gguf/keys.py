"""What edgespec adds to the GGUF files that it writes. `docs/gguf.md` is the reference."""

VERSION = 2  # version 1 has no seal, fingerprint, or list of files or end tokens
TARGET_NAME, DRAFT_NAME, TRIMMED_NAME = "target.gguf", "draft.gguf", "draft-trimmed.gguf"

FORMAT = "edgespec.version"
SEAL = "edgespec.seal"
FINGERPRINT = "edgespec.fingerprint"
STOP_TOKENS = "edgespec.stop_tokens"
# In the target. Files lie in its own folder.
TABLES = "edgespec.tables"
FILES = "edgespec.files"  # those that are not GGUF, each as its SHA-256, a space and its name
DRAFT = "edgespec.draft"
TRIMMED_DRAFT = "edgespec.trimmed_draft"
AGREEMENT = "edgespec.draft_agreement"
CACHE = "edgespec.kv"

# The trimmed draft claims an architecture that llama.cpp does not know, so that stock builds
# refuse it. It takes embeddings, not token ids.
TRIMMED_ARCHITECTURE = "edgespec-trimmed"
REAL_ARCHITECTURE = "edgespec.architecture"
EMBEDDING_SCALE = "edgespec.embedding_scale"
