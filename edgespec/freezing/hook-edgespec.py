"""What a frozen program takes of edgespec: all that runs a bundle or a GGUF file on `native`."""

from importlib.util import find_spec

from PyInstaller.utils.hooks import collect_data_files, logger  # type: ignore

from edgespec.backends.native.extension import MISSING

datas = collect_data_files("edgespec", excludes=["**/*.pyi", "**/py.typed"])

# The package imports these by name, on first use.
hiddenimports = ["edgespec.loading", "edgespec.export.api"]

# In an editable install it lies apart from the sources, where PyInstaller does not look.
if (extension := find_spec("edgespec._native")) and extension.origin:
    binaries = [(extension.origin, "edgespec")]
else:
    logger.warning(MISSING)

# Only edgespec's own imports are passed over: a program that imports one of these gets it.
excludedimports = [
    *("torch", "transformers", "onnx", "onnx_ir", "gguf", "filelock"),  # for exporting
    *("onnxruntime", "llama_cpp"),  # the other backends
    *("onnxruntime_genai", "openvino", "openvino_genai", "optimum"),  # the benchmark's peers
    *("tokenizers", "llguidance"),  # 19 MB: edgespec has its own reader, and few need schemas
    "huggingface_hub",  # which would bring torch, if that is installed
    "rich",  # and this, IPython
]
