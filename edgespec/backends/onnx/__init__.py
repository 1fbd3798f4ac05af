"""The backend that runs ONNX graphs through ONNX Runtime."""
