"""`audit`: detect label errors, duplicates, leaks and outliers in a data source."""
