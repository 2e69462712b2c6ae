"""`study`: measure whether a ranking of architectures transfers between data sets."""
