"""Export a model as a SavedModel, a LiteRT flatbuffer or an ONNX file."""
