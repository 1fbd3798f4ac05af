"""llguidance reads its version from its metadata as it is imported, and has no hook of its own."""

from PyInstaller.utils.hooks import copy_metadata  # type: ignore

datas = copy_metadata("llguidance")

# For schemas on the gguf backend, in a program that imports llama_cpp itself.
hiddenimports = ["llguidance.llamacpp"]
excludedimports = ["llama_cpp"]
