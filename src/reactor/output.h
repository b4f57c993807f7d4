/* Keeps the files of different runs apart, though their processes can't ask one another and may or
 * may not share a disk. The first to come has the folder that the user named, and says so in a file
 * there. Any other gets a subfolder of its own name. These calls wait for the disk. */
#ifndef BPSR_REACTOR_OUTPUT_H
#define BPSR_REACTOR_OUTPUT_H

#include <limits.h>

#include "base/id.h"

struct bpsr_folder {
    char path[PATH_MAX];
};

/* The folder for one kind of a run's files, such as "timeline". No call fails: if the folder
 * can't be made, writing to it says why. */
struct bpsr_folder bpsr_output_of_run(const char *parent, const char *kind, struct bpsr_id run);

/* parent/name, made if need be. */
struct bpsr_folder bpsr_output_within(const char *parent, const char *name);

#endif
