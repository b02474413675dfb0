#include "core.h"

/* A digest of the sources that this library was built from. */
AT_EXPORT const char *at_sources(void) { return AT_SOURCES; }
