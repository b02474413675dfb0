"""Sources and sinks behind URLs. Importing this imports no extra.

    opening            the way in: it puts the rest together for one URL
    urls               text and options, without I/O
    http, hub, buckets origins: each turns one request into one reply; buckets has the sink too
    settings           obstore's arguments, from the caller's options
    clients            obstore's, shared between objects
    connections        what http sends its requests over
    download           the one loop that retries, resumes and holds to a version
    sources            for origins that offer ranges and for those that do not
    cache              keeps blocks of them on the local disk
    session            keeps all of it on one proactor's loop, whoever calls

Every coroutine here may be awaited from any scheduler.
"""

from .opening import create_url, list_url, open_url, remove_url
