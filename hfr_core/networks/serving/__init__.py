"""Networks as ONNX graphs. Exporting one needs torch; running one needs only ONNX Runtime."""
