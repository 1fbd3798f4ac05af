"""Chooses a backend, and opens models on it."""

import logging

from edgespec.bundle.cache_modes import with_cache
from edgespec.bundle.manifest import Bundle, StoredModel
from edgespec.errors import EdgespecError, UsageError
from edgespec.runtime.backends.contract import Backend
from edgespec.runtime.backends.extension import chosen_kernels, why_not_native
from edgespec.runtime.device import MAX_THREADS, default_threads
from edgespec.runtime.settings import check_choice, check_integer

BACKENDS = ("auto", "native", "onnx")

_log = logging.getLogger("edgespec")


class Hardware:
    """A backend and its threads, which a target and its draft share."""

    def __init__(
        self, backend: str = "auto", provider: str | None = None, threads: int | None = None
    ) -> None:
        check_choice("backend", backend, BACKENDS)
        if threads is not None:
            check_integer("threads", threads, 1, MAX_THREADS)
        if provider is not None and not isinstance(provider, str):
            raise UsageError("provider must be a name, such as 'cpu' or 'cuda'")
        if backend == "native" and provider not in (None, "cpu"):
            raise UsageError(f"the native backend runs on the CPU, not on {provider!r}")
        if backend == "auto":
            backend = "native" if provider in (None, "cpu") else "onnx"
            if backend == "native" and (reason := why_not_native()):
                _log.warning("running on ONNX Runtime, which is slower, because %s", reason)
                backend = "onnx"
        self.backend, self.provider = backend, provider
        self.threads = threads or default_threads()
        self.kernels = chosen_kernels() if backend == "native" else None
        if self.kernels:
            import edgespec._native as _native

            try:
                self._pool = _native.Pool(self.threads)
            except RuntimeError as error:
                raise EdgespecError(f"cannot start {self.threads} threads: {error}") from error

    def open(
        self, bundle: Bundle, model: StoredModel, context: int, kv: str | None = None
    ) -> Backend:
        if self.kernels:
            from edgespec.runtime.backends.native import NativeBackend

            model = with_cache(model, kv) if kv else model
            return NativeBackend(
                bundle, model, pool=self._pool, kernels=self.kernels, context=context
            )
        from edgespec.runtime.backends.onnx import OnnxBackend

        if kv in ("int8", "int4", "zipcache"):
            raise UsageError(f"kv={kv} needs the native backend: onnx keeps its cache in floats")
        return OnnxBackend(
            bundle, model, threads=self.threads, context=context, provider=self.provider
        )
