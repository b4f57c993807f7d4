#include "network.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MOMENTUM 0.9F
#define WEIGHT_DECAY 1e-4F

/* Four floats at any address. Spelled out, because compilers vectorize little at -O2. */
typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));

/* sum += factor * row */
static void add_scaled(float *sum, float factor, const float *row, size_t length) {
    size_t i = 0;
    for (; i + 8 <= length; i += 8) {
        *(quad *)&sum[i] += factor * *(const quad *)&row[i];
        *(quad *)&sum[i + 4] += factor * *(const quad *)&row[i + 4];
    }
    for (; i < length; i++)
        sum[i] += factor * row[i];
}

static float dot(const float *a, const float *b, size_t length) {
    quad sums = {0};
    size_t i = 0;
    for (; i + 4 <= length; i += 4)
        sums += *(const quad *)&a[i] * *(const quad *)&b[i];
    float sum = sums[0] + sums[1] + sums[2] + sums[3];
    for (; i < length; i++)
        sum += a[i] * b[i];
    return sum;
}

static float *zeros(size_t count) {
    float *values = calloc(count, sizeof *values);
    if (values == NULL) {
        fputs("fashion-mnist: out of memory\n", stderr);
        exit(EXIT_FAILURE);
    }
    return values;
}

void network_create(struct network *network) {
    static const char *const names[LAYERS] = {"fc1", "fc2", "fc3"};
    static const size_t widths[LAYERS + 1] = {PIXELS, 256, 128, CLASSES};
    for (int i = 0; i < LAYERS; i++) {
        size_t inputs = widths[i], outputs = widths[i + 1], count = (inputs + 1) * outputs;
        network->layers[i] = (struct layer){.name = names[i],
                                            .inputs = inputs,
                                            .outputs = outputs,
                                            .count = count,
                                            .parameters = zeros(count),
                                            .gradient = zeros(count),
                                            .velocity = zeros(count),
                                            .input = zeros(MAX_BATCH * inputs),
                                            .output_gradient = zeros(MAX_BATCH * outputs)};
    }
}

void network_destroy(struct network *network) {
    for (struct layer *layer = network->layers; layer < network->layers + LAYERS; layer++) {
        free(layer->parameters);
        free(layer->gradient);
        free(layer->velocity);
        free(layer->input);
        free(layer->output_gradient);
    }
}

uint64_t random_next(uint64_t *state) {
    uint64_t bits = *state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

void network_randomize(struct network *network, uint64_t seed) {
    for (struct layer *layer = network->layers; layer < network->layers + LAYERS; layer++) {
        float bound = sqrtf(6 / (float)layer->inputs); /* Keeps the variance through a ReLU. */
        for (size_t i = 0; i < layer->inputs * layer->outputs; i++)
            layer->parameters[i] = bound * ((float)(random_next(&seed) >> 40) / (1 << 23) - 1);
    }
}

/* Half of all pixels and activations are zero, so both passes skip those. */
static void layer_forward(const struct layer *layer, size_t batch, float *output) {
    size_t inputs = layer->inputs, outputs = layer->outputs;
    const float *biases = layer->parameters + inputs * outputs;
    for (size_t sample = 0; sample < batch; sample++) {
        const float *input = layer->input + sample * inputs;
        float *sum = memcpy(output + sample * outputs, biases, outputs * sizeof *biases);
        for (size_t i = 0; i < inputs; i++) {
            if (input[i] > 0)
                add_scaled(sum, input[i], layer->parameters + i * outputs, outputs);
        }
    }
}

/* Adds one sample's cross-entropy to score, and turns its logits into that loss's gradient. */
static void judge(float *logits, int label, struct score *score) {
    int best = 0;
    for (int i = 1; i < CLASSES; i++)
        best = logits[i] > logits[best] ? i : best;
    float top = logits[best], total = 0;
    for (int i = 0; i < CLASSES; i++)
        total += expf(logits[i] - top);
    score->loss += logf(total) + top - logits[label];
    score->correct += best == label;
    for (int i = 0; i < CLASSES; i++)
        logits[i] = expf(logits[i] - top) / total - (float)(i == label);
}

struct score network_forward(struct network *network, const struct dataset *set,
                             const size_t *indices, size_t batch) {
    struct layer *layers = network->layers;
    network->batch = batch;
    for (size_t sample = 0; sample < batch; sample++) {
        const uint8_t *image = set->images + indices[sample] * PIXELS;
        for (size_t i = 0; i < PIXELS; i++)
            layers[0].input[sample * PIXELS + i] = (float)image[i] / 255;
    }
    /* Skipping the inputs that aren't positive is also the ReLU. */
    for (int i = 0; i < LAYERS - 1; i++)
        layer_forward(&layers[i], batch, layers[i + 1].input);
    float *logits = layers[LAYERS - 1].output_gradient;
    layer_forward(&layers[LAYERS - 1], batch, logits);

    struct score score = {0};
    for (size_t sample = 0; sample < batch; sample++)
        judge(logits + sample * CLASSES, set->labels[indices[sample]], &score);
    return score;
}

void network_backward(struct network *network, int index) {
    const struct layer *layer = &network->layers[index];
    size_t inputs = layer->inputs, outputs = layer->outputs;
    float *input_gradient = index > 0 ? network->layers[index - 1].output_gradient : NULL;
    memset(layer->gradient, 0, layer->count * sizeof *layer->gradient);
    for (size_t sample = 0; sample < network->batch; sample++) {
        const float *input = layer->input + sample * inputs;
        const float *error = layer->output_gradient + sample * outputs;
        for (size_t i = 0; i < inputs; i++) {
            if (input[i] > 0)
                add_scaled(layer->gradient + i * outputs, input[i], error, outputs);
            if (input_gradient != NULL)
                input_gradient[sample * inputs + i] =
                    input[i] > 0 ? dot(layer->parameters + i * outputs, error, outputs) : 0;
        }
        add_scaled(layer->gradient + inputs * outputs, 1, error, outputs);
    }
}

void layer_update(struct layer *layer, float learning_rate, size_t samples) {
    add_scaled(layer->velocity, MOMENTUM - 1, layer->velocity, layer->count);
    add_scaled(layer->velocity, 1 / (float)samples, layer->gradient, layer->count);
    add_scaled(layer->velocity, WEIGHT_DECAY, layer->parameters, layer->count);
    add_scaled(layer->parameters, -learning_rate, layer->velocity, layer->count);
}
