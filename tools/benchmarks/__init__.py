"""The suites that tools/benchmark runs."""
