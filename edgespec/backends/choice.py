"""Chooses a backend, and opens models on it."""

import logging

from edgespec.backends.contract import Backend
from edgespec.backends.native.extension import chosen_kernels, why_not_native
from edgespec.backends.onnx.graphs import PACKING_SINCE
from edgespec.bundle.graph_names import PACKED
from edgespec.bundle.layout import with_cache
from edgespec.bundle.manifest import Bundle, StoredModel
from edgespec.device import MAX_THREADS, default_threads, starting_on_performance_cpus
from edgespec.errors import EdgespecError, UsageError
from edgespec.options import check_choice, check_integer

BACKENDS = ("auto", "native", "onnx", "gguf")

_log = logging.getLogger("edgespec")


class Hardware:
    """The backend for bundles and its threads, which a target and its draft may share."""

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
        self.requested, self._not_native = backend, None
        if backend == "auto":
            backend = "native" if provider in (None, "cpu") else "onnx"
            if backend == "native" and (reason := why_not_native()):
                self._not_native = reason
                backend = "onnx"
        self.backend, self.provider = backend, provider
        self.threads = threads or default_threads()
        self.kernels = chosen_kernels() if backend == "native" else None
        if self.kernels:
            import edgespec._native as _native

            try:
                with starting_on_performance_cpus(self.threads):
                    self._pool = _native.Pool(self.threads)
            except RuntimeError as error:
                raise EdgespecError(f"cannot start {self.threads} threads: {error}") from error

    def open(
        self, bundle: Bundle, model: StoredModel, context: int, kv: str | None = None
    ) -> Backend:
        model = with_cache(model, kv) if kv else model
        if self.kernels:
            from edgespec.backends.native.backend import NativeBackend

            return NativeBackend(
                bundle, model, pool=self._pool, kernels=self.kernels, context=context
            )
        if self.backend == "gguf":
            raise UsageError(
                f"{bundle.folder} is a bundle: for the gguf backend, export with --format gguf"
            )
        if reason := self._not_native:
            self._not_native = None  # said once
            _log.warning("running on ONNX Runtime, which is slower, because %s", reason)
        from edgespec.backends.onnx.backend import OnnxBackend

        if kv in ("int4", "zipcache"):
            raise UsageError(f"kv={kv} needs the native backend; onnx takes auto, int8 or f16")
        backend = OnnxBackend(
            bundle, model, threads=self.threads, context=context, provider=self.provider
        )
        if kv == "int8" and backend.graph != PACKED:
            raise UsageError(
                "on onnx, kv=int8 needs a bundle exported with int4 weights or --kv int8 (by this "
                "release, if the model has key biases), and the CPU provider of ONNX Runtime "
                "{}.{} or later".format(*PACKING_SINCE)
            )
        return backend
