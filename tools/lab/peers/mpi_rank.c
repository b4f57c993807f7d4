/* A rank that times Open MPI as bpsr-bench times bpsr, and checks every element.
 * mpi.py compiles and starts it. lab/ranks/gloo.py has the same flags, values and document. */
#include <getopt.h>
#include <mpi.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum operation {
    PUSH_PULL,
    BROADCAST,
    ALL_GATHER,
    REDUCE_SCATTER,
    ALL_TO_ALL,
    OPERATIONS
};

enum {
    PERIOD = 2039,    /* Elements. A prime, so that it divides no segment size. */
    RANK_STEP = 4096, /* Keeps the sum of up to 64 ranks exact. */
    CELL_ELEMENTS = 32768,
};

/* For the bare loop, which matches no calls and checks nothing. Each of two ranks has two. */
struct cell {
    _Atomic size_t step;
    float elements[CELL_ELEMENTS];
};

struct trial {
    enum operation operation;
    bool series, packed, bare;
    struct cell *cells[2];
    int iterations, warm_ups;
    int rank, size;
    int *counts;
    size_t tensor_count, total;
    float *input, *output; /* Sums and broadcasts are in place, and use output only to pack. */
};

static _Noreturn void fail(const char *reason) {
    fprintf(stderr, "mpi-rank: %s\n", reason);
    MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    abort();
}

static void *resize(void *memory, size_t count, size_t item_bytes) {
    void *resized = realloc(memory, (count + 1) * item_bytes);
    if (resized == NULL)
        fail("there is no memory; choose a smaller size");
    return resized;
}

static void read_counts(struct trial *trial, const char *path) {
    FILE *file = fopen(path, "re");
    if (file == NULL)
        fail("the file of --counts can't be read");
    for (int count; fscanf(file, "%d", &count) == 1; trial->total += (size_t)count) {
        trial->counts = resize(trial->counts, trial->tensor_count + 1, sizeof count);
        trial->counts[trial->tensor_count++] = count;
    }
    fclose(file);
}

static enum operation find_operation(const char *name) {
    static const char *const names[] = {"push-pull", "broadcast", "all-gather", "reduce-scatter",
                                        "all-to-all"};
    for (enum operation operation = PUSH_PULL; operation < OPERATIONS; operation++) {
        if (strcmp(name, names[operation]) == 0)
            return operation;
    }
    fail("--op names no operation");
}

static void read_flags(struct trial *trial, int argc, char **argv) {
    static const struct option flags[] = {
        {"op", required_argument, NULL, 'o'},
        {"counts", required_argument, NULL, 'c'},
        {"iterations", required_argument, NULL, 'n'},
        {"warm-up", required_argument, NULL, 'w'},
        {"series", no_argument, NULL, 's'},
        {"packed", no_argument, NULL, 'p'},
        {"bare", no_argument, NULL, 'b'},
        {NULL, 0, NULL, 0},
    };
    for (int flag; (flag = getopt_long(argc, argv, "", flags, NULL)) != -1;) {
        if (flag == 'o')
            trial->operation = find_operation(optarg);
        else if (flag == 'c')
            read_counts(trial, optarg);
        else if (flag == 'n')
            trial->iterations = (int)strtol(optarg, NULL, 10);
        else if (flag == 'w')
            trial->warm_ups = (int)strtol(optarg, NULL, 10);
        else if (flag == '?')
            fail("a flag is unknown");
        trial->series |= flag == 's';
        trial->bare |= flag == 'b';
        trial->packed |= flag == 'p';
    }
}

/* Element i of a rank's input is (i + stamp) % PERIOD + rank * RANK_STEP. */
static void fill(const struct trial *trial, size_t stamp) {
    for (size_t i = 0; i < trial->total; i++)
        trial->input[i] = (float)((int)((i + stamp) % PERIOD) + trial->rank * RANK_STEP);
}

/* values should be the sum of the inputs of ranks low to high, from where i + stamp is first. */
static size_t count_wrong(const float *values, size_t count, size_t first, int low, int high) {
    int terms = high - low + 1, offset = (low + high) * terms / 2 * RANK_STEP;
    size_t wrong = 0;
    for (size_t i = 0; i < count; i++)
        wrong += values[i] != (float)((int)((first + i) % PERIOD) * terms + offset);
    return wrong;
}

static size_t check(const struct trial *trial, size_t stamp) {
    size_t block = trial->total / (size_t)trial->size, own = stamp + (size_t)trial->rank * block;
    if (trial->operation == PUSH_PULL)
        return count_wrong(trial->input, trial->total, stamp, 0, trial->size - 1);
    if (trial->operation == BROADCAST)
        return count_wrong(trial->input, trial->total, stamp, 0, 0);
    if (trial->operation == REDUCE_SCATTER)
        return count_wrong(trial->output, block, own, 0, trial->size - 1);
    size_t wrong = 0, first = trial->operation == ALL_GATHER ? stamp : own;
    for (int rank = 0; rank < trial->size; rank++)
        wrong += count_wrong(trial->output + (size_t)rank * block, block, first, rank, rank);
    return wrong;
}

static void sum_barely(const struct trial *trial, float *restrict tensor, int count) {
    static size_t step;
    for (int part; count > 0; tensor += part, count -= part) {
        step++;
        struct cell *own = &trial->cells[trial->rank][step % 2];
        struct cell *other = &trial->cells[!trial->rank][step % 2];
        part = count < CELL_ELEMENTS ? count : CELL_ELEMENTS;
        memcpy(own->elements, tensor, (size_t)part * sizeof *tensor);
        atomic_store_explicit(&own->step, step, memory_order_release);
        while (atomic_load_explicit(&other->step, memory_order_acquire) != step)
            continue;
        for (int i = 0; i < part; i++)
            tensor[i] += other->elements[i];
    }
}

static void share_cells(struct trial *trial, MPI_Win *window) {
    void *own;
    MPI_Aint bytes = 2 * sizeof(struct cell);
    MPI_Win_allocate_shared(bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &own, window);
    memset(own, 0, (size_t)bytes);
    for (int rank = 0, unit; rank < 2; rank++)
        MPI_Win_shared_query(*window, rank, &bytes, &unit, &trial->cells[rank]);
}

static void sum(const struct trial *trial) {
    if (trial->packed) {
        memcpy(trial->output, trial->input, trial->total * sizeof(float));
        MPI_Allreduce(MPI_IN_PLACE, trial->output, (int)trial->total, MPI_FLOAT, MPI_SUM,
                      MPI_COMM_WORLD);
        memcpy(trial->input, trial->output, trial->total * sizeof(float));
        return;
    }
    float *tensor = trial->input;
    for (size_t i = 0; i < trial->tensor_count; tensor += trial->counts[i++]) {
        if (trial->bare)
            sum_barely(trial, tensor, trial->counts[i]);
        else
            MPI_Allreduce(MPI_IN_PLACE, tensor, trial->counts[i], MPI_FLOAT, MPI_SUM,
                          MPI_COMM_WORLD);
    }
}

static void exchange(const struct trial *trial) {
    float *in = trial->input, *out = trial->output;
    int block = (int)(trial->total / (size_t)trial->size);
    if (trial->operation == PUSH_PULL)
        sum(trial);
    else if (trial->operation == BROADCAST)
        MPI_Bcast(in, (int)trial->total, MPI_FLOAT, 0, MPI_COMM_WORLD);
    else if (trial->operation == ALL_GATHER)
        MPI_Allgather(in, block, MPI_FLOAT, out, block, MPI_FLOAT, MPI_COMM_WORLD);
    else if (trial->operation == ALL_TO_ALL)
        MPI_Alltoall(in, block, MPI_FLOAT, out, block, MPI_FLOAT, MPI_COMM_WORLD);
    else {
        /* MPI_Reduce_scatter_block has no ring. */
        int *blocks = resize(NULL, (size_t)trial->size, sizeof *blocks);
        for (int rank = 0; rank < trial->size; rank++)
            blocks[rank] = block;
        MPI_Reduce_scatter(in, out, blocks, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        free(blocks);
    }
}

/* Returns the slowest rank's seconds. */
static double iterate(const struct trial *trial, size_t stamp) {
    fill(trial, stamp);
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    exchange(trial);
    double seconds = (MPI_Wtime() - start) / (trial->series ? (double)trial->tensor_count : 1);
    /* Gathered and not reduced, since the algorithm that is forced for sums may not suit this. */
    double *all = resize(NULL, (size_t)trial->size, sizeof *all);
    MPI_Allgather(&seconds, 1, MPI_DOUBLE, all, 1, MPI_DOUBLE, MPI_COMM_WORLD);
    for (int rank = 0; rank < trial->size; rank++)
        seconds = all[rank] > seconds ? all[rank] : seconds;
    free(all);
    if (check(trial, stamp) != 0)
        fail("a result has wrong elements");
    return seconds;
}

int main(int argc, char **argv) {
    struct trial trial = {.iterations = 1};
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &trial.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &trial.size);
    read_flags(&trial, argc, argv);
    MPI_Win window;
    if (trial.bare)
        share_cells(&trial, &window);
    trial.input = resize(NULL, trial.total, sizeof(float));
    trial.output = resize(NULL, trial.total, sizeof(float));
    memset(trial.output, 0xa5, trial.total * sizeof(float));

    if (trial.rank == 0)
        printf("{\"version\": \"%d.%d.%d\", \"seconds\": [", OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION,
               OMPI_RELEASE_VERSION);
    for (int i = -trial.warm_ups; i < trial.iterations; i++) {
        double seconds = iterate(&trial, (size_t)((long)i + trial.warm_ups));
        if (trial.rank == 0 && i >= 0)
            printf("%s%.9f", i > 0 ? ", " : "", seconds);
    }
    if (trial.rank == 0)
        puts("]}");
    if (trial.bare)
        MPI_Win_free(&window);
    free(trial.counts);
    free(trial.input);
    free(trial.output);
    return MPI_Finalize() != MPI_SUCCESS;
}
