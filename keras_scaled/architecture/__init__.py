"""Network architectures as plain data, with their scaling and cost. Imports no Keras."""
