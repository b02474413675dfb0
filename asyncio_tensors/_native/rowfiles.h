/* The files that rows are gathered from. One that is known by its path holds no descriptor between
   two reads, so there may be any number of them, and each read ends by checking its version. */
#ifndef AT_ROWFILES_H
#define AT_ROWFILES_H

#include "job.h"

typedef struct at_files at_files;

typedef struct {
    int64_t offset, nbytes;
    char *target;
} at_range;

/* What was wrong with a file, if it was no error of the system's. */
typedef enum { AT_SAME, AT_GONE, AT_REPLACED, AT_RESIZED, AT_MODIFIED, AT_DIFFERENT } at_change;

typedef struct {
    int64_t file, change, size;
} at_fault;

/* Ranges of one file, whose offsets do not fall. */
typedef struct {
    at_job *job;
    at_files *files;
    int64_t file;
    bool may_map;
    const at_range *first, *end;
    at_fault *fault; /* filled in if this is what fails the job */
} at_request;

/* Keep the mappings until `at_files_leave`. False if the files have been closed. */
bool at_files_enter(at_files *files);
AT_EXPORT void at_files_leave(at_files *files);

/* Whether rows have lately come from the disk, rather than from the page cache. */
AT_EXPORT bool at_files_cold(const at_files *files);
void at_files_set_cold(at_files *files, bool cold);

/* Have the disk begin on the ranges. */
void at_files_prefetch(const at_request *it);

/* Fill the ranges, or fail the job. */
void at_files_read(const at_request *it);

#endif
