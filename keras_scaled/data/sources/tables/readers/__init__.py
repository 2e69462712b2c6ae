"""Read CSV, workbook and JSON files as rows of text."""
