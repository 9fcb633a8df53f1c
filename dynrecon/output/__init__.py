"""The export of results: arrays, tables, figures, movies and the report."""
