"""The compiled core, which moves bytes without the GIL, and its binding."""

from .blocks import Block, trim_blocks
from .casts import Cast, kernel
from .chains import Call, Chain
from .crc import crc32, crc_join
from .frames import Fill, Framed, Origin, Scan
from .jobs import Job, Lanes, Port, Queue
from .moves import (
    CutShortError,
    Extent,
    MoveJob,
    Part,
    Pieces,
    copy_bytes,
    copy_on_host,
    gather_bytes,
)
from .overflow import astype, first_rounded
from .receive import WINDOW_BYTES, Inlet, Receive, Received
from .rows import Gather, RowColumn, RowFile, RowFiles, RowOrder, RowSegment, RowTarget
from .shared import SharedMemory
from .small_files import ReadFiles
from .uploads import (
    HOST_DRIVER,
    MOST_SEATS,
    Driver,
    DriverError,
    Slots,
    Uploaded,
    UploadJob,
    Uploads,
)
from .writes import WriteJob
