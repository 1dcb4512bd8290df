/* What lazy.py times the lazy arrays against, as one would write it by hand. */
#include <stdint.h>

/* `out` may be `y`. */
void daxpy(double *out, double a, const double *x, const double *y, int64_t n, int64_t threads)
{
#pragma omp parallel for simd schedule(static) num_threads(threads)
    for (int64_t i = 0; i < n; i++)
        out[i] = a * x[i] + y[i];
}

/* `a` and `b` start with the same boundary. The answer is in `a` after an even number of sweeps. */
void jacobi(double *a, double *b, int64_t n, int64_t sweeps, int64_t threads)
{
    for (int64_t sweep = 0; sweep < sweeps; sweep++) {
        const double *restrict u = sweep % 2 ? b : a;
        double *restrict v = sweep % 2 ? a : b;
#pragma omp parallel for schedule(static) num_threads(threads)
        for (int64_t i = 1; i < n - 1; i++)
#pragma omp simd
            for (int64_t j = 1; j < n - 1; j++) {
                int64_t p = i * n + j;
                v[p] = 0.25 * (u[p - n] + u[p + n] + u[p - 1] + u[p + 1]);
            }
    }
}
