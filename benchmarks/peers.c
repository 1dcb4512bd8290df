/* The workloads as one would write them by hand: a single pass for each step, with buffers swapped. */
#include <stdint.h>

void heat3d(double *a, double *b, const double *restrict Ci, double c, int64_t n, int64_t nt)
{
    for (int64_t step = 0; step < nt; step++) {
        const double *restrict T = step % 2 ? b : a;
        double *restrict T2 = step % 2 ? a : b;
#pragma omp parallel for schedule(static)
        for (int64_t i = 1; i < n - 1; i++)
            for (int64_t j = 1; j < n - 1; j++)
#pragma omp simd
                for (int64_t k = 1; k < n - 1; k++) {
                    int64_t p = (i * n + j) * n + k;
                    T2[p] = T[p] + c * Ci[p] * ((T[p + n * n] - 2 * T[p] + T[p - n * n])
                                                + (T[p + n] - 2 * T[p] + T[p - n])
                                                + (T[p + 1] - 2 * T[p] + T[p - 1]));
                }
    }
}

void wave(double *a, double *b, double *c, const double *restrict speed2, const double *source,
          double *trace, int64_t n, int64_t nt)
{
    double *fields[3] = {a, b, c};
    for (int64_t t = 0; t < nt; t++) {
        const double *restrict old = fields[t % 3], *restrict now = fields[(t + 1) % 3];
        double *restrict new = fields[(t + 2) % 3];
#pragma omp parallel for schedule(static)
        for (int64_t i = 1; i < n - 1; i++)
#pragma omp simd
            for (int64_t j = 1; j < n - 1; j++) {
                int64_t p = i * n + j;
                double curvature = now[p + n] + now[p - n] + now[p + 1] + now[p - 1] - 4 * now[p];
                new[p] = 2 * now[p] - old[p] + speed2[p] * curvature;
            }
        new[n / 2 * n + n / 2] += source[t];
        trace[t] = new[n / 3 * n + n / 3];
    }
}
