"""Threads, loops and host memory. Nothing here knows what a tensor is."""

from .blocking import block_on, on_calling_thread, thread_state
from .free_threading import work_context
from .futures import Cancelled, Future, Wakeup, finished, release_frames
from .lanes import Lane, current_lane
from .limiters import FifoLock, WaitQueue
from .memory import (
    CACHE_BYTES,
    HUGE_PAGE,
    SHARED_BYTES,
    host_empty,
    mapped_bytes,
    may_be_cut_short,
    scratch,
    set_inherited,
    start_bare_thread,
    touch_pages,
)
from .pool import Pool, default_pool
from .proactor import Place, Proactor
from .ring import Ring, Slot
from .schedulers import (
    AsyncioScheduler,
    LoopScheduler,
    Scheduler,
    current_loop,
    current_scheduler,
    pace,
)
from .tasks import (
    Prefetcher,
    Task,
    acquire,
    all_done,
    block,
    cancel_and_wait,
    map_bounded,
    spawn,
    together,
    wait_detached,
    wait_or_cancel,
    wait_shielded,
)
from .threadless import python_is_exiting, shutdown
from .topology import MACHINE
from .workers import Job, SerialExecutor, Workers, job_checkpoint
