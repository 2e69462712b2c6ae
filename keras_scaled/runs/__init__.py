"""Run directories, and evaluation, prediction, explanation and export of finished runs."""
