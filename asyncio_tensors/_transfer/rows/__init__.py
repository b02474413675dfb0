"""Rows of tensors that lie in many files, gathered into batches.

table, order    where each row lies, and which rows a batch has; no I/O
files           opens a file again, and sees that it is the one that was scanned
picks           the rows that one read wants of one segment
local, mapped   plain rows on this machine, by system calls or from a mapping
cold            hurries those that are not in the page cache
decoded         rows that are compressed, chunked or in Fortran order
recycling       memory for batches
gather          chooses among all these
"""
