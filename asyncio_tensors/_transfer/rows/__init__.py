"""Rows of tensors that lie in many files, gathered into batches.

table, order    where each row lies, and which rows a batch has; no I/O
files           opens a file again, and sees that it is the one that was scanned
picks           the rows that one read wants of one segment
mapped, decoded the ways to rows that plain reads would be slow for, or cannot reach
gather          chooses among them
"""
