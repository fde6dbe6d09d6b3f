"""Model export, ONNX conversion, model cards and upload to the Hub."""
