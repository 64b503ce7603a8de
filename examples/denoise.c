/* Filters raw float32 samples from stdin to stdout, one call for each sample. */
#include <stdio.h>
#include "denoiser.h"

int main(void) {
    static _Alignas(64) float state[DENOISER_STATE_SIZE];
    float x, y;
    denoiser_reset(state);
    while (fread(&x, sizeof x, 1, stdin)) {
        denoiser_run(state, &x, &y, 1);
        fwrite(&y, sizeof y, 1, stdout);
    }
}
