"""The keras-scaled command line. Each command parses flags and makes one library call."""
