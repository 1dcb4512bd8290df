// The workloads as one writes them by hand: a thread for each cell, and a pass over memory for each kernel.
// gpu_by_hand.py puts N and the workload's numbers in front, and keeps only the workload's own section.
#define KERNEL extern "C" __global__ void __launch_bounds__(256)
#define CELL(count)                                      \
    const int p = blockIdx.x * blockDim.x + threadIdx.x; \
    if (p >= (count)) return
#define CELL2 CELL(N * N); const int i = p / N, j = p % N
#define CELL3 CELL(N * N * N); const int i = p / (N * N), j = p / N % N, k = p % N
#define INNER(index) ((index) > 0 && (index) < N - 1)
#define AROUND(u, p) (u[p + N] + u[p - N] + u[p + 1] + u[p - 1])
typedef const double* __restrict__ In;
typedef double* __restrict__ Out;

#if defined(jacobi2d)
KERNEL step(In u, Out next) {
    CELL2;
    const int q = j ? p : p + 1;
    if (INNER(i) && j < N - 1) next[p] = 0.25 * AROUND(u, q);
}

#elif defined(heat3d) || defined(heat3d_fluxes)
KERNEL step(In T, Out next, In Ci) {
    CELL3;
    if (!(INNER(i) && INNER(j) && INNER(k))) return;
    const double twice = 2 * T[p];
    const double x = T[p + N * N] - twice + T[p - N * N], y = T[p + N] - twice + T[p - N];
    next[p] = T[p] + C * Ci[p] * (x + y + (T[p + 1] - twice + T[p - 1]));
}

#elif defined(acoustic3d)
KERNEL velocities(In P, Out X, Out Y, Out Z) {
    CELL3;
    if (i) X[p] -= A * (P[p] - P[p - N * N]);
    if (j) Y[p + i * N] -= A * (P[p] - P[p - N]);
    if (k) Z[p + i * N + j] -= A * (P[p] - P[p - 1]);
}
KERNEL pressure(Out P, In X, In Y, In Z) {
    CELL3;
    const int y = p + i * N, z = y + j;
    P[p] -= B * ((X[p + N * N] - X[p]) + (Y[y + N] - Y[y]) + (Z[z + 1] - Z[z]));
}

#elif defined(gray_scott)
KERNEL step(const float* __restrict__ U, float* __restrict__ nextU, const float* __restrict__ V, float* __restrict__ nextV) {
    CELL2;
    const int above = i ? p - N : p + N * (N - 1), below = i < N - 1 ? p + N : j;
    const int left = j ? p - 1 : p + N - 1, right = j < N - 1 ? p + 1 : p - j;
    const float u = U[p], v = V[p], reaction = u * v * v;
    nextU[p] = u + (float(DU) * (U[above] + U[below] + U[left] + U[right] - 4 * u) - reaction + float(FEED) * (1 - u));
    nextV[p] = v + (float(DV) * (V[above] + V[below] + V[left] + V[right] - 4 * v) + reaction - float(FEED + KILL) * v);
}

#elif defined(flame)
KERNEL step(const float* __restrict__ T, float* __restrict__ next, float* __restrict__ fuel) {
    CELL2;
    if (!(INNER(i) && INNER(j))) return;
    float& left = fuel[(i - 1) * (N - 2) + j - 1];
    const float mid = T[p], burnt = 0.02f * left * expf(-2 / mid);
    next[p] = mid + (0.2f * (AROUND(T, p) - 4 * mid) + burnt - 0.01f * tanhf(mid - 0.5f));
    left -= burnt;
}

#elif defined(wave_loops)
KERNEL step(In old, In now, Out next, In speed2, In source, Out trace, int t) {
    CELL2;
    if (!(INNER(i) && INNER(j))) return;
    double value = 2 * now[p] - old[p] + speed2[p] * (AROUND(now, p) - 4 * now[p]);
    if (i == N / 2 && j == N / 2) value += source[t];
    if (i == N / 3 && j == N / 3) trace[t] = value;
    next[p] = value;
}

#elif defined(red_black)
KERNEL relax(double* u, In f, int colour) {
    CELL(N * (N / 2 + 1));
    const int i = p / (N / 2 + 1), j = p % (N / 2 + 1) * 2 + (i + colour) % 2, q = i * N + j;
    if (INNER(i) && INNER(j)) u[q] = 0.25 * (u[q - N] + u[q + N] + u[q - 1] + u[q + 1] + f[q]);
}

#elif defined(cavity_small)
KERNEL sweep(In psi, Out next, In w) {
    CELL2;
    if (INNER(i) && INNER(j)) next[p] = 0.25 * (AROUND(psi, p) + H * H * w[p]);
}
KERNEL walls(In psi, Out w) {
    CELL2;
    if (j == N - 1) w[p] = -2 * psi[p - 1] / (H * H) - 2 / H;
    else if (!(INNER(i) && j)) w[p] = -2 * psi[j == 0 ? p + 1 : i == 0 ? p + N : p - N] / (H * H);
}
KERNEL advect(In w, Out next, In psi) {
    CELL2;
    next[p] = w[p];
    if (!(INNER(i) && INNER(j))) return;
    const double u = (psi[p + 1] - psi[p - 1]) / (2 * H), v = (psi[p - N] - psi[p + N]) / (2 * H);
    const double carried = (u * (w[p + N] - w[p - N]) + v * (w[p + 1] - w[p - 1])) / (2 * H);
    next[p] += DT * (NU * (AROUND(w, p) - 4 * w[p]) / (H * H) - carried);
}
#endif
