"""Self-contained HTML reports, plots and tables."""
