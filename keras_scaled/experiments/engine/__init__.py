"""Shared experiment infrastructure: trials, their result store, and their subprocesses."""
