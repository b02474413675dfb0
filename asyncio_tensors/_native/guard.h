/* Reading a mapped file raises SIGBUS where the file has been cut short, or its disk fails.
   A guard turns that into an error, and passes any other SIGBUS on. */
#ifndef AT_GUARD_H
#define AT_GUARD_H

#include "core.h"

/* Call `read`. False if a fault cut it short, so it must hold no lock and no allocation. */
bool at_guarded(void (*read)(void *argument), void *argument);

/* `memmove` under a guard. False if either side is a mapping that faults. */
AT_EXPORT bool at_copy(void *target, const void *source, size_t nbytes);

#endif
