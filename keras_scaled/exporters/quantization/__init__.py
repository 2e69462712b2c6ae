"""Weight-only and full-integer post-training quantization of LiteRT files."""
