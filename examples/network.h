/* A 784-256-128-10 perceptron with ReLU and softmax, trained by SGD with momentum.
 * It knows nothing of bpsr. */
#ifndef NETWORK_H
#define NETWORK_H

#include "dataset.h"

enum {
    LAYERS = 3,
    MAX_BATCH = 240,
};

struct layer {
    const char *name;
    size_t inputs, outputs;
    size_t count;               /* Of parameters: a row of weights per input, then the biases. */
    float *parameters;          /* These three hold count values. */
    float *gradient, *velocity; /* Of the loss summed over the batch; its running average. */
    float *input;               /* These two hold a row per sample. */
    float *output_gradient;
};

struct network {
    struct layer layers[LAYERS];
    size_t batch; /* Samples in the last forward pass. */
};

/* Sums over a batch. */
struct score {
    double loss, correct;
};

/* Every parameter starts at zero. Exits if memory runs out. */
void network_create(struct network *network);
void network_destroy(struct network *network);

void network_randomize(struct network *network, uint64_t seed);

/* Classifies the images with those indices: at most MAX_BATCH, and possibly none. */
struct score network_forward(struct network *network, const struct dataset *set,
                             const size_t *indices, size_t batch);

/* Fills one layer's gradient. After a forward pass, call it from the last layer to the first. */
void network_backward(struct network *network, int index);

/* Takes a step against the gradient, which is a sum over that many samples. */
void layer_update(struct layer *layer, float learning_rate, size_t samples);

/* The next of a repeatable sequence (SplitMix64). */
uint64_t random_next(uint64_t *state);

#endif
