"""Commands that run many trials (pick, search, compare, study), plus data audits and budgets."""
