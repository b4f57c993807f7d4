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

/* Makes the folder that the user named, and gives its absolute path, from malloc. NULL, with errno,
 * unless it can be written. */
char *bpsr_output_prepare(const char *path);

struct bpsr_output_rank {
    struct bpsr_id run;
    uint32_t machine, rank, local_rank;
};

/* A rank's timeline, which goes to two files: rank-N.json, and BytePS's comm.json. Both appear at
 * the close, whole or not at all. It has no FILE, whose buffer a forked child would flush again. */
struct bpsr_output_trace {
    char paths[2][PATH_MAX + 64], drafts[2][PATH_MAX + 64];
    int fds[2];
    int error; /* The first errno value. From then on nothing is written. */
    char buffer[1 << 16];
    size_t buffered;
};

void bpsr_output_trace_open(struct bpsr_output_trace *trace, const char *parent,
                            struct bpsr_output_rank rank);
/* text must be shorter than the buffer. */
void bpsr_output_trace_add(struct bpsr_output_trace *trace, const char *text);
/* Returns the error. */
int bpsr_output_trace_close(struct bpsr_output_trace *trace);

#endif
