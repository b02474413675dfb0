"""Vocabulary that every layer shares: errors, limits, dtypes, specs and strided layouts."""
