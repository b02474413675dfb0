"""Datasets: rows of tensors that lie in many files, gathered into batches.

listing, shards  find the files, and choose those that are shards
describe, scan   read each one's headers, and join their columns
raw, log_shards  the same, for headerless files and for logs
table, order     where each row lies, and which rows a batch has; no I/O
mix              the rows of several datasets, interleaved by weight; no I/O
passes           which epoch a pass is, and the state that resumes it
workers          counts the passes of a DataLoader's workers
access           the credentials for each file
files            opens a file again, and checks that it is the one that was scanned
local            the tables from which the core gathers plain rows of local files
cold             prefetches files that are not in the page cache
picks            all other rows and values, as ranges of bytes
decoded          rows that are compressed, chunked or in Fortran order
ragged           rows of varying length
checksums        verifies the tensors that a pass takes rows of
log_rows         a log's rows, verified by its journals
gather           chooses among all these
transforms       calls the user's functions on a batch, and seeds them
indexing         rows by their numbers, outside any pass
dataset, batches the public classes
"""

from .batches import Batches, BlockingBatches
from .dataset import Dataset, blocking_raw, blocking_scan
from .ray_source import read
