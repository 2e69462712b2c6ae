"""Image files: listing, decoding, and converting their samples to 0-255 pixels."""
