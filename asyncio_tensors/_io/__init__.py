"""Where bytes come from and go to. Nothing here knows a format or a device."""

from .base import (
    INLINE_BYTES,
    PIECE_BYTES,
    UNCACHED,
    Opener,
    RangeReadable,
    RangeSource,
    Readable,
    Sink,
    Source,
    StreamSource,
    Writable,
    at_once,
    on_worker,
)
from .channels import (
    ChannelSink,
    Readiness,
    SocketChannel,
    queued_bytes,
    receive_descriptors,
    send_descriptors,
)
from .file_sinks import (
    AppendSink,
    Writing,
    has_name,
    lock_exclusively,
    make_folder,
    sync_folder,
    sync_if_possible,
    unlock,
)
from .files import FileSource, expand, open_without_waiting, read_at, sync_file
from .folders import Folder, LocalFolder, folder_at
from .inbox import Claim, Inbox
from .local import LocalSource, MemorySource
from .outbox import Outbox
from .permissions import Permissions
from .remote import list_url, open_url
from .remote.download import RemoteSource, Version, not_found
from .remote.settings import public_options
from .remote.sources import CONNECTIONS
from .remote.urls import (
    BUCKETS,
    Access,
    checked_headers,
    split_url,
    url_file_name,
    url_label,
    url_scheme,
)
from .reopening import OpenFiles, ReopenedSource, file_allowance
from .resolve import (
    local_path,
    open_hub_copy,
    open_remote,
    path_source,
    resolve_source,
    resolve_target,
)
from .seekable import FileStream, MemoryStream, VectoredStream
from .segments import Segment
from .sources import JoinedSource, PieceSource, Rewindable, Spool, first_bytes
