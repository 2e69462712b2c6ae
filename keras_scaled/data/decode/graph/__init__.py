"""In-graph image decoding, for exported models and streamed sources."""
