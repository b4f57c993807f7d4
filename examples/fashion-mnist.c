/* Trains a classifier of clothes, data-parallel, with bpsr. Every call to bpsr is in this file.
 *
 * Each rank holds the whole network and takes its share of every batch. The ranks sum their
 * gradients, so all take the same step and their weights stay equal, bit for bit.
 *
 * make builds it in the source tree. Against an installed bpsr, in this folder:
 *     cc -O3 -o fashion-mnist fashion-mnist.c network.c dataset.c \
 *         $(pkg-config --cflags --libs bpsr zlib) -lm
 *     bpsr-run -n 4 ./fashion-mnist
 *
 * The data is Fashion-MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research,
 * under the MIT licence: https://github.com/zalandoresearch/fashion-mnist
 * Debian and Ubuntu ship it as dataset-fashion-mnist. */
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <bpsr.h>

#include "dataset.h"
#include "network.h"

#define DEFAULT_FOLDER "/usr/share/datasets/fashion-mnist"
#define PEAK_LEARNING_RATE 0.1F
#define WARM_UP_SHARE 0.15F

enum {
    BATCH = MAX_BATCH, /* Over all ranks, so that their number doesn't change what is learned. */
    DEFAULT_STEPS = 1250,
    REPORTS = 10,
    SEED = 2026,
    EXIT_USAGE = 2,
};

struct trainer {
    bpsr_job *job;
    size_t rank, size;
    struct dataset train, test;
    struct network network;
    size_t *order; /* A shuffle of the training set, the same on every rank. */
    size_t next_in_order;
    uint64_t random_state;
};

static void fail(const char *reason) {
    fprintf(stderr, "fashion-mnist: %s\n", reason);
    exit(EXIT_FAILURE);
}

static void check(int status) {
    if (status != BPSR_OK)
        fail(bpsr_error());
}

static void *allocate(size_t bytes) {
    void *memory = malloc(bytes);
    if (memory == NULL)
        fail("out of memory");
    return memory;
}

/* Of count items, this rank takes those from share_start(rank) to share_start(rank + 1). */
static size_t share_start(const struct trainer *trainer, size_t rank, size_t count) {
    return count * rank / trainer->size;
}

static void broadcast_initial_weights(struct trainer *trainer) {
    if (trainer->rank == 0)
        network_randomize(&trainer->network, SEED);
    for (int i = 0; i < LAYERS; i++) {
        struct layer *layer = &trainer->network.layers[i];
        bpsr_op *op;
        check(bpsr_broadcast(trainer->job, layer->parameters, layer->count, BPSR_FLOAT32, 0, NULL,
                             &op));
        check(bpsr_wait(op));
    }
}

/* The indices of the next BATCH images. Each epoch has a new order. */
static const size_t *next_batch(struct trainer *trainer) {
    if (trainer->next_in_order == 0 || trainer->next_in_order + BATCH > trainer->train.count) {
        for (size_t i = 0; i < trainer->train.count; i++) {
            size_t other = random_next(&trainer->random_state) % (i + 1);
            trainer->order[i] = other < i ? trainer->order[other] : i;
            trainer->order[other] = i;
        }
        trainer->next_in_order = 0;
    }
    trainer->next_in_order += BATCH;
    return trainer->order + trainer->next_in_order - BATCH;
}

/* Returns the loss, summed over this rank's share of the batch. */
static double take_step(struct trainer *trainer, float learning_rate) {
    struct network *network = &trainer->network;
    size_t first = share_start(trainer, trainer->rank, BATCH);
    size_t count = share_start(trainer, trainer->rank + 1, BATCH) - first;
    struct score score =
        network_forward(network, &trainer->train, next_batch(trainer) + first, count);

    /* Each gradient travels while the next is computed. The first layer's is made last but needed
     * first, so it has the highest priority. */
    bpsr_op *sums[LAYERS];
    for (int i = LAYERS - 1; i >= 0; i--) {
        struct layer *layer = &network->layers[i];
        network_backward(network, i);
        check(bpsr_push_pull(
            trainer->job, layer->gradient, layer->gradient, layer->count, BPSR_FLOAT32, BPSR_SUM,
            BPSR_OPTIONS(.name = layer->name, .priority = LAYERS - i, .gradient = 1), &sums[i]));
    }
    for (int i = 0; i < LAYERS; i++) {
        check(bpsr_wait(sums[i]));
        layer_update(&network->layers[i], learning_rate, BATCH);
    }
    return score.loss;
}

static double sum_over_ranks(const struct trainer *trainer, double value) {
    bpsr_op *op;
    check(bpsr_push_pull(trainer->job, &value, &value, 1, BPSR_FLOAT64, BPSR_SUM, NULL, &op));
    check(bpsr_wait(op));
    return value;
}

static double test_accuracy_percent(struct trainer *trainer) {
    size_t next = share_start(trainer, trainer->rank, trainer->test.count);
    size_t end = share_start(trainer, trainer->rank + 1, trainer->test.count);
    double correct = 0;
    while (next < end) {
        size_t indices[MAX_BATCH], count = 0;
        while (count < MAX_BATCH && next < end)
            indices[count++] = next++;
        correct += network_forward(&trainer->network, &trainer->test, indices, count).correct;
    }
    return 100 * sum_over_ranks(trainer, correct) / (double)trainer->test.count;
}

/* Rises and then falls in a straight line. */
static float learning_rate_at(long step, long steps) {
    float done = ((float)step - 0.5F) / (float)steps;
    return PEAK_LEARNING_RATE *
           (done < WARM_UP_SHARE ? done / WARM_UP_SHARE : (1 - done) / (1 - WARM_UP_SHARE));
}

static double clock_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static void train(struct trainer *trainer, long steps) {
    long steps_per_report = steps < 100 ? steps : steps / REPORTS;
    double started = clock_seconds(), loss = 0, samples = 0;
    for (long step = 1; step <= steps; step++) {
        loss += take_step(trainer, learning_rate_at(step, steps));
        samples += BATCH;
        if (step % steps_per_report != 0 && step != steps)
            continue;
        double mean_loss = sum_over_ranks(trainer, loss) / samples;
        double accuracy = test_accuracy_percent(trainer);
        if (trainer->rank == 0)
            printf("step %4ld/%ld  epoch %.1f  loss %.4f  test accuracy %.2f%%  %5.1f s\n", step,
                   steps, (double)step * BATCH / (double)trainer->train.count, mean_loss, accuracy,
                   clock_seconds() - started);
        loss = samples = 0;
    }
}

/* A bit is the same on all ranks exactly if its AND over them equals its OR. */
static bool ranks_agree(const struct trainer *trainer, const struct layer *layer) {
    size_t bytes = layer->count * sizeof *layer->parameters;
    uint8_t *all = allocate(bytes), *any = allocate(bytes);
    bpsr_op *all_op, *any_op;
    check(bpsr_push_pull(trainer->job, layer->parameters, all, bytes, BPSR_UINT8, BPSR_BAND, NULL,
                         &all_op));
    check(bpsr_push_pull(trainer->job, layer->parameters, any, bytes, BPSR_UINT8, BPSR_BOR, NULL,
                         &any_op));
    check(bpsr_wait(all_op));
    check(bpsr_wait(any_op));
    bool agree = memcmp(all, any, bytes) == 0;
    free(all);
    free(any);
    return agree;
}

static void run(struct trainer *trainer, long steps) {
    check(bpsr_init(&trainer->job, NULL));
    trainer->rank = (size_t)bpsr_rank(trainer->job);
    trainer->size = (size_t)bpsr_size(trainer->job);
    if (trainer->rank == 0)
        printf("Fashion-MNIST (Zalando Research): %zu images, in batches of %d, on %zu rank%s\n",
               trainer->train.count, BATCH, trainer->size, trainer->size == 1 ? "" : "s");

    broadcast_initial_weights(trainer);
    train(trainer, steps);

    for (int i = 0; i < LAYERS; i++) {
        if (!ranks_agree(trainer, &trainer->network.layers[i]))
            fail("the ranks' weights differ; check that all run the same build");
    }
    if (trainer->rank == 0)
        puts("every rank holds the same weights, bit for bit");
    check(bpsr_shutdown(trainer->job));
}

static void usage(int status) {
    fprintf(status == EXIT_SUCCESS ? stdout : stderr,
            "Usage: bpsr-run -n RANKS fashion-mnist [--data FOLDER] [--steps N]\n\n"
            "  --data FOLDER  where the four .gz files are (" DEFAULT_FOLDER ")\n"
            "  --steps N      batches to train on, 1 or more (%d)\n",
            DEFAULT_STEPS);
    exit(status);
}

static void parse_flags(int argc, char **argv, const char **folder, long *steps) {
    static const struct option flags[] = {{"data", required_argument, NULL, 'd'},
                                          {"steps", required_argument, NULL, 's'},
                                          {"help", no_argument, NULL, 'h'},
                                          {"version", no_argument, NULL, 'V'},
                                          {NULL, 0, NULL, 0}};
    for (int flag; (flag = getopt_long(argc, argv, "h", flags, NULL)) != -1;) {
        char *rest;
        if (flag == 'd') {
            *folder = optarg;
        } else if (flag == 's') {
            *steps = strtol(optarg, &rest, 10);
            if (*steps < 1 || *rest != '\0')
                usage(EXIT_USAGE);
        } else if (flag == 'V') {
            printf("fashion-mnist (bpsr %s)\n", bpsr_version());
            exit(EXIT_SUCCESS);
        } else {
            usage(flag == 'h' ? EXIT_SUCCESS : EXIT_USAGE);
        }
    }
    if (optind < argc)
        usage(EXIT_USAGE);
}

int main(int argc, char **argv) {
    static struct trainer trainer = {.random_state = SEED};
    const char *folder = DEFAULT_FOLDER;
    long steps = DEFAULT_STEPS;
    parse_flags(argc, argv, &folder, &steps);
    setvbuf(stdout, NULL, _IOLBF, 0); /* Under a launcher, stdout is a pipe. */

    if (!dataset_load(&trainer.train, folder, "train") ||
        !dataset_load(&trainer.test, folder, "t10k"))
        return EXIT_FAILURE;
    if (trainer.train.count < BATCH)
        fail("the training set is smaller than one batch");
    trainer.order = allocate(trainer.train.count * sizeof *trainer.order);
    network_create(&trainer.network);

    run(&trainer, steps);

    network_destroy(&trainer.network);
    free(trainer.order);
    dataset_free(&trainer.train);
    dataset_free(&trainer.test);
    return EXIT_SUCCESS;
}
