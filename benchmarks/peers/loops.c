/* The workloads as one would write them by hand: one pass over memory for each step, with buffers swapped.
   The threads start once, outside the time loop, unless a test ends it. */
#include <math.h>
#include <stdint.h>
#ifdef _OPENMP
#include <omp.h>
#else
#define omp_get_thread_num() 0
#define omp_get_num_threads() 1
#endif

static inline double larger(double a, double b) { return a > b ? a : b; }

void jacobi2d(double *a, double *b, int64_t n, int64_t nt)
{
#pragma omp parallel
    for (int64_t step = 0; step < nt; step++) {
        const double *restrict old = step % 2 ? b : a;
        double *restrict u = step % 2 ? a : b;
#pragma omp for schedule(static)
        for (int64_t i = 1; i < n - 1; i++) {
#pragma omp simd
            for (int64_t p = i * n + 1; p < (i + 1) * n - 1; p++)
                u[p] = 0.25 * (old[p + n] + old[p - n] + old[p + 1] + old[p - 1]);
            u[i * n] = u[i * n + 1];
        }
    }
}

/* The largest change is found in the same pass. It leaves the number of sweeps. */
void jacobi2d_residual(double *a, double *b, int64_t n, double tolerance, int64_t *sweeps)
{
    double change;
    int64_t step = 0;
    do {
        const double *restrict old = step % 2 ? b : a;
        double *restrict u = step++ % 2 ? a : b;
        change = 0;
#pragma omp parallel for schedule(static) reduction(max : change) firstprivate(old, u, n)
        for (int64_t i = 1; i < n - 1; i++) {
#pragma omp simd reduction(max : change)
            for (int64_t p = i * n + 1; p < (i + 1) * n - 1; p++) {
                u[p] = 0.25 * (old[p + n] + old[p - n] + old[p + 1] + old[p - 1]);
                change = larger(change, fabs(u[p] - old[p]));
            }
            u[i * n] = u[i * n + 1];
            change = larger(change, fabs(u[i * n] - old[i * n]));
        }
    } while (change > tolerance);
    *sweeps = step;
}

void heat3d(double *a, double *b, const double *restrict Ci, double c, int64_t n, int64_t nt)
{
#pragma omp parallel firstprivate(c, n)
    for (int64_t step = 0; step < nt; step++) {
        const double *restrict T = step % 2 ? b : a;
        double *restrict T2 = step % 2 ? a : b;
#pragma omp for schedule(static)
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

static inline void accelerate(double *restrict V, const double *behind, const double *ahead, double a,
                              int64_t count)
{
#pragma omp simd
    for (int64_t k = 0; k < count; k++)
        V[k] -= a * (ahead[k] - behind[k]);
}

/* In place: a row of cells first updates the faces ahead of it, while the pressure on both sides is still old.
   The faces between two threads' slabs are updated before either starts. */
void acoustic3d(double *P, double *Vx, double *Vy, double *Vz, double a, double b, int64_t n, int64_t nt)
{
#pragma omp parallel firstprivate(a, b, n)
    {
        int64_t thread = omp_get_thread_num(), threads = omp_get_num_threads(), plane = n * n;
        int64_t first = n * thread / threads, end = n * (thread + 1) / threads;
        for (int64_t step = 0; step < nt; step++) {
            if (0 < first && first < end)
                accelerate(Vx + first * plane, P + (first - 1) * plane, P + first * plane, a, plane);
#pragma omp barrier
            for (int64_t i = first; i < end; i++)
                for (int64_t j = 0; j < n; j++) {
                    double *p = P + (i * n + j) * n, *vx = Vx + (i * n + j) * n;
                    double *vy = Vy + (i * (n + 1) + j) * n, *vz = Vz + (i * n + j) * (n + 1);
                    if (i + 1 < end)
                        accelerate(vx + plane, p, p + plane, a, n);
                    if (j + 1 < n)
                        accelerate(vy + n, p, p + n, a, n);
                    accelerate(vz + 1, p, p + 1, a, n - 1);
#pragma omp simd
                    for (int64_t k = 0; k < n; k++)
                        p[k] -= b * ((vx[k + plane] - vx[k]) + (vy[k + n] - vy[k]) + (vz[k + 1] - vz[k]));
                }
#pragma omp barrier
        }
    }
}

/* One pass for each colour. */
void red_black(double *restrict u, const double *restrict f, int64_t n, int64_t nt)
{
#pragma omp parallel
    for (int64_t pass = 0; pass < 2 * nt; pass++) {
#pragma omp for schedule(static)
        for (int64_t i = 1; i < n - 1; i++)
#pragma omp simd
            for (int64_t p = i * n + 2 - (i + pass) % 2; p < (i + 1) * n - 1; p += 2)
                u[p] = 0.25 * (u[p - n] + u[p + n] + u[p - 1] + u[p + 1] + f[p]);
    }
}

void wave_loops(double *a, double *b, double *c, const double *restrict speed2, const double *source,
                double *trace, int64_t n, int64_t nt)
{
    double *fields[3] = {a, b, c};
#pragma omp parallel
    for (int64_t t = 0; t < nt; t++) {
        const double *restrict old = fields[t % 3], *restrict now = fields[(t + 1) % 3];
        double *restrict new = fields[(t + 2) % 3];
#pragma omp for schedule(static)
        for (int64_t i = 1; i < n - 1; i++)
#pragma omp simd
            for (int64_t p = i * n + 1; p < (i + 1) * n - 1; p++) {
                double curvature = now[p + n] + now[p - n] + now[p + 1] + now[p - 1] - 4 * now[p];
                new[p] = 2 * now[p] - old[p] + speed2[p] * curvature;
            }
#pragma omp single
        {
            new[n / 2 * n + n / 2] += source[t];
            trace[t] = new[n / 3 * n + n / 3];
        }
    }
}
