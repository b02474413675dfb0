/* A device is a table of functions. They have the signatures of the CUDA driver's, and give 0 or
   the device's own code for an error. Those that a device does not need are null. */
#ifndef AT_DEVICE_H
#define AT_DEVICE_H

#include "core.h"

typedef struct {
    void *context;
    int (*select)(void *context);       /* cuCtxSetCurrent */
    int (*exchange_capture)(int *mode); /* cuThreadExchangeStreamCaptureMode */
    int (*copy)(uint64_t target, const void *source, size_t nbytes, void *stream);
    int (*record)(void *event, void *stream);
    int (*wait)(void *event);
    /* Where the others are Python's: whether it can still be called. */
    int (*usable)(void);
} at_device;

#endif
