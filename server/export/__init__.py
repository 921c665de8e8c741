"""A run's model for applications that have no FedThorn: an ONNX file, or transformers' folder."""
