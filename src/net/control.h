/* The bodies of the frames between nodes and the scheduler. See bpsr-protocol(7).
 * Nodes are numbered: the ranks first, then the bpsr-server processes. */
#ifndef BPSR_NET_CONTROL_H
#define BPSR_NET_CONTROL_H

#include "net/name.h"
#include "net/wire.h"

#define BPSR_NO_NODE UINT32_MAX
#define BPSR_NO_MACHINE UINT32_MAX

enum {
    BPSR_HOST_NAME_BYTES = 64
};

/* What a node knows about itself and the job; BPSR_UNSET for what it doesn't. */
struct bpsr_application {
    int32_t role; /* A bpsr_role. */
    int32_t rank, size, local_rank, local_size;
    int32_t machine_id, machine_count, server_count;
    int32_t partition_bytes;
    int32_t may_serve;
    int32_t asynchronous;
    int32_t share; /* BPSR_SERVER_SHARE. */
    int32_t process;
    int32_t rdma;
    uint32_t compression;   /* A worker's: a hash of what it compresses unasked, and never 0. */
    struct bpsr_id machine; /* Equal for the ranks of one machine. */
    struct bpsr_id host;    /* Equal for the nodes of one kernel and network namespace. */
    char host_name[BPSR_HOST_NAME_BYTES];
    struct bpsr_job_name name; /* A daemon's has only the id. */
    char source[96];           /* A worker's: where its rank and size come from. */
};

/* Fills in what every role says. Not on a reactor. */
void bpsr_application_init(struct bpsr_application *application, enum bpsr_role role,
                           const struct bpsr_settings *settings);
void bpsr_code_application(struct bpsr_codec *codec, struct bpsr_application *application);

/* What a worker of an elastic job adds to its APPLY. */
struct bpsr_ticket {
    int64_t step;
    uint32_t generation, rank; /* Those that it had. A newcomer's generation is 0. */
    uint32_t min_size;         /* Its own BPSR_MIN_SIZE, or 0. */
};

void bpsr_code_ticket(struct bpsr_codec *codec, struct bpsr_ticket *ticket);

/* What all the ranks of a generation are told; bpsr_generation explains the fields. */
struct bpsr_seal {
    int64_t step;
    uint32_t number, holder, behind;
};

void bpsr_code_seal(struct bpsr_codec *codec, struct bpsr_seal *seal);

struct bpsr_host_name {
    char text[BPSR_HOST_NAME_BYTES];
};

/* The assembled job, as one node is told. */
struct bpsr_roster {
    struct bpsr_id job; /* Fresh for each job; lanes prove it. */
    struct bpsr_id team;
    uint32_t node, serves;
    uint32_t local_rank, local_size;
    uint32_t size, machine_count, server_count;
    uint32_t *machine_of; /* For each rank. Reading allocates it, and the reader frees it. */
    /* For each machine; NULL writes empty ones. After reading, they are freed with machine_of. */
    struct bpsr_host_name *host_names;
};

/* The most that it takes on the wire. */
static inline size_t bpsr_roster_bytes(const struct bpsr_roster *roster) {
    return sizeof *roster + roster->size * sizeof(uint32_t) +
           roster->machine_count * (sizeof(uint16_t) + BPSR_HOST_NAME_BYTES);
}

void bpsr_code_roster(struct bpsr_codec *codec, struct bpsr_roster *roster);

/* For a job that has no scheduler to say it: makes the fault of a link to rank the job's. */
void bpsr_fault_blame_rank(struct bpsr_fault *fault, uint32_t rank, const char *host_name);

/* A node that sums. An empty host means the scheduler's, however the reader reaches that. A rank
 * that hasn't been asked to listen gives only its number of cores. */
struct bpsr_service {
    struct bpsr_endpoint endpoint;
    uint32_t lane_count;
    uint64_t memory_bytes; /* BPSR_SERVER_MEMORY. */
};

void bpsr_code_service(struct bpsr_codec *codec, struct bpsr_service *service);

struct bpsr_share {
    uint32_t node;
    uint32_t machine;    /* BPSR_NO_MACHINE for a bpsr-server on a spare one. */
    uint32_t weight;     /* With 0 it is dialled, but has no virtual lane. */
    uint32_t first_lane; /* The number of its first core's. No number is 0, or is used twice. */
    uint32_t serves;     /* It has had a weight. */
    float speed;         /* As BPSR_SERVER_SHARE gives it. */
    struct bpsr_service service;
};

/* Who sums what, during one epoch. */
struct bpsr_placement {
    uint32_t partition_bytes;
    uint32_t local_lanes;  /* To each rank of one's machine; 0 if the job has no relays. */
    uint32_t sums_locally; /* Whether a call within one machine may stay off the servers. */
    uint32_t dials_near;   /* Whether a server on a rank's machine is reached by its Unix socket. */
    uint32_t wants_rates;
    uint32_t restores;     /* A server was lost, so weights rest until they have been restored. */
    uint32_t is_repeat;    /* By a new scheduler, whatever step of a remapping the last was at. */
    uint32_t lanes_used;   /* The highest number so far. */
    uint32_t server_count; /* The bpsr-servers that the job has, with a share or without. */
    uint32_t share_count;
    struct bpsr_share *shares; /* By machine. Reading allocates it, and the reader frees it. */
};

void bpsr_code_placement(struct bpsr_codec *codec, struct bpsr_placement *placement);

/* What a node tells a new scheduler of a running job, after its application. A server has one for
 * each tenant. */
struct bpsr_standing {
    struct bpsr_id job;
    struct bpsr_id scheduler; /* The last that knew the job. */
    uint32_t node;
    struct bpsr_id team;
};

/* What a rank adds, before its roster and the body of its last PLACEMENT. */
struct bpsr_progress {
    uint32_t epoch, cores;
    uint32_t lacks_restoring, has_lost_lanes, has_left;
    struct bpsr_seal seal; /* Its number is 0 unless the job is elastic. */
};

void bpsr_code_standing(struct bpsr_codec *codec, struct bpsr_standing *standing);
void bpsr_code_progress(struct bpsr_codec *codec, struct bpsr_progress *progress);

/* The body of HANDED_OVER is an array of these. */
struct bpsr_lane_stock {
    uint64_t node;
    struct bpsr_stock stock;
};

/* The body of RATES has one for each share: what its lanes have answered since the last, and for
 * how long they had work that no rank was late with. */
struct bpsr_lane_rate {
    uint64_t bytes, busy_ns;
};

#endif
