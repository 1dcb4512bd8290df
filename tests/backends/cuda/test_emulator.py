"""The emulator, on hand-written kernels: what is right on a card is right here, and what is not fails."""

import os
from pathlib import Path

import numpy as np
import pytest
from support.oracle import usable

from stencil_nb.compile.backends.cuda import availability, codegen
from stencil_nb.compile.backends.cuda.devices import nvrtc
from stencil_nb.compile.backends.cuda.devices.emulator import Traffic
from stencil_nb.compile.backends.cuda.devices.protocol import Call
from stencil_nb.compile.schedule.gpu.cards import CARDS

# `flaw` switches on a mistake.
KERNELS = {
    "reverse": """
        double* tile = (double*)grid::shared_memory();
        for (int round = 0; round < 3; round++) {
            tile[t] = u[i];
            if (flaw != 1) __syncthreads();
            u[i] = tile[blockDim.x - 1 - t] + 1;
            if (flaw != 2) __syncthreads();
        }""",
    "within_a_warp": """
        __shared__ double tile[64];
        tile[t] = u[i];
        if (!flaw) __syncwarp();
        u[i] = tile[t ^ 1];""",
    "two_roles": """
        __shared__ double tile[32];
        if (t < 32) {
            tile[t] = u[i];
            if (flaw) __syncthreads(); else grid::barrier();
        } else {
            if (flaw) __syncthreads(); else grid::barrier();
            u[i] = tile[t - 32];
        }""",
    "early_exit": "if (flaw && t >= 32) return; __syncthreads();",
    "shuffles": """
        const double x = u[i];
        const float left = __shfl_up_sync(~0u, float(x), 1);
        const double right = __shfl_down_sync(~0u, x, 2), fifth = __shfl_sync(~0u, x, 37);
        const unsigned half = t % 32 < 16 ? 0xffffu : 0xffff0000u;
        u[i] = left + 1e3 * right + 1e6 * fifth + 1e9 * __shfl_xor_sync(half, t, 3);""",
    "divergent": """
        if (flaw == 1 && t % 32 == 7) return;
        if (flaw != 2 || t % 2) u[i] = __shfl_sync(flaw == 3 ? 0xffffu : ~0u, u[i], 0);
        __syncthreads();""",
    "votes": """
        const unsigned thirds = __ballot_sync(~0u, t % 3 == 0);
        const int in_warp = __any_sync(~0u, t == 40), in_block = __syncthreads_or(i == 70);
        u[i] = thirds + 0.5 * in_warp + 0.25 * in_block + 0.125 * __syncthreads_or(0);""",
    "pipeline": """
        double* stages = (double*)grid::shared_memory() + t;
        for (int stage = 0; stage < 2; stage++) {
            grid::copy_async(stages + stage * blockDim.x, u + (stage + 1) * blockDim.x + t);
            if (flaw != 2) grid::commit_copies();
        }
        if (flaw != 1) grid::wait_for_copies<1>();
        u[t] = stages[0];
        if (flaw != 3) grid::wait_for_copies<0>();
        u[t] += stages[blockDim.x];""",
    "narrow_and_wide_copies": """
        struct alignas(16) Pair { double first, second; };
        char* shared = grid::shared_memory();
        grid::copy_async((Pair*)shared, (const Pair*)(u + 2 + flaw));
        grid::copy_async((float*)(shared + 16), (const float*)(u + 5));
        grid::copy_async((float*)(shared + 20), (const float*)(u + 5) + 1);
        grid::commit_copies();
        grid::wait_for_copies<0>();
        u[0] = ((double*)shared)[0] + ((double*)shared)[1] + ((double*)shared)[2];""",
    "stray": """
        double* tile = (double*)grid::shared_memory();
        if (flaw == 1) grid::element(u + i + 1) = 0;
        if (flaw == 2) tile[t + 1] = 0;
        if (flaw == 3) tile[t - 1] = 0;
        if (flaw == 4) u[i] = grid::shared_element(tile + t + 1);""",
    "stale": """
        __shared__ double fixed;
        double* dynamic = (double*)grid::shared_memory();
        u[i] = i % 2 ? *(volatile double*)&fixed : *dynamic;
        fixed = *dynamic = 1;""",
    "rotate_blocks": """
        __shared__ double held[64];
        unsigned* arrived = (unsigned*)(u + gridDim.x * blockDim.x);
        for (unsigned meeting = 1; meeting <= 6; meeting++) {
            if (meeting % 2) held[t] = ((volatile double*)u)[(i + blockDim.x) % (gridDim.x * blockDim.x)];
            else u[i] = held[t];
            __threadfence();
            __syncthreads();
            if (t == 0) {
                atomicAdd(arrived, 1u);
                while (flaw != 1 && *(volatile unsigned*)arrived < meeting * gridDim.x + flaw) grid::pause();
                __threadfence();
            }
            __syncthreads();
        }""",
    "many_locals": """
        volatile double own[2000];
        for (int k = 0; k < 2000; k++) own[k] = t;
        __syncthreads();
        u[i] = own[0] + own[1999];""",
    "every_block_reads_all": """
        double sum = 0;
        for (int k = 0; k < 64; k++) sum += grid::element(u + k);
        grid::element(u + 64 + i) = sum;""",
}
HEADERS = [Path(codegen.__file__).with_name(f"{name}.cuh") for name in ("numpy", "primitives", "stencil")]
SOURCE = "\n".join(
    [
        "typedef int Index;",
        *(header.read_text() for header in HEADERS),
        *(
            f'extern "C" __global__ void __launch_bounds__(1024, 1) {name}(double* u, int flaw) {{'
            f"const int t = threadIdx.x, i = blockIdx.x * blockDim.x + t; {body}\n}}"
            for name, body in KERNELS.items()
        ),
    ]
)


def runner(target):
    hardware = availability.hardware(usable(target).partition(":")[2])
    kernels = hardware.load(SOURCE, list(KERNELS), False)

    def run(name, blocks, threads, flaw=0, u=None, **options):
        u = np.arange(float(blocks * threads)) if u is None else u.copy()
        memory = hardware.allocate(u.nbytes)
        hardware.copy(memory.address, u.ctypes.data, u.nbytes)
        arguments = np.uint64(memory.address), np.int32(flaw)
        hardware.launch([Call(kernels[name], blocks, threads, arguments, **options)])
        hardware.copy(u.ctypes.data, memory.address, u.nbytes)
        return u

    run.hardware = hardware
    return run


@pytest.fixture(scope="module")
def emulate():
    return runner("cupy:emulated")


@pytest.fixture(scope="module", params=["cupy:emulated", pytest.param("cupy", marks=pytest.mark.gpu)])
def run(request):
    """What is right is tried on a card too, which shows that the emulator is faithful."""
    return runner(request.param)


def reversed_blocks(blocks, threads):
    return np.arange(float(blocks * threads)).reshape(blocks, -1)[:, ::-1].ravel() + 3


@pytest.mark.parametrize("threads", [3, 64, 1000, 1024])
def test_barriers(run, threads):
    assert (run("reverse", 3, threads, shared_bytes=8 * threads) == reversed_blocks(3, threads)).all()


def test_more_than_48_kb_of_shared_memory(run):
    assert (run("reverse", 2, 64, shared_bytes=60_000) == reversed_blocks(2, 64)).all()


@pytest.mark.parametrize("flaw", [1, 2])
@pytest.mark.parametrize("seed", range(4))
def test_a_missing_barrier_gives_a_wrong_value(emulate, monkeypatch, flaw, seed):
    monkeypatch.setattr(emulate.hardware, "seed", seed)
    assert (emulate("reverse", 1, 64, flaw, shared_bytes=512) != reversed_blocks(1, 64)).any()


def test_the_seed_decides_the_order(emulate, monkeypatch):
    def outcome(seed):
        monkeypatch.setattr(emulate.hardware, "seed", seed)
        return emulate("reverse", 1, 256, 1, shared_bytes=2048).tobytes()

    assert outcome(1) == outcome(1) != outcome(2)


def test_lanes_do_not_run_in_step(emulate):
    assert (emulate("within_a_warp", 1, 64) == np.arange(64) ^ 1).all()
    assert (emulate("within_a_warp", 1, 64, 1) != np.arange(64) ^ 1).any()


def test_warps_meet_at_a_barrier_from_different_places(run):
    assert (run("two_roles", 1, 64) == np.arange(64) % 32).all()


def test_shuffles(run):
    t = np.arange(64)
    lane = t % 32
    want = t - (lane > 0) + 1e3 * (t + 2 * (lane < 30)) + 1e6 * (t - lane + 5) + 1e9 * (t ^ 3)
    assert (run("shuffles", 1, 64) == want).all()


def test_votes(run):
    i = np.arange(128)
    thirds = np.repeat(((i % 64 % 3 == 0) << i % 32).reshape(4, 32).sum(axis=1), 32)
    assert (run("votes", 2, 64) == thirds + 0.5 * (i % 64 >= 32) + 0.25 * (i >= 64)).all()


def test_asynchronous_copies(run):
    u = np.arange(192.0)
    assert (run("pipeline", 1, 64, u=u, shared_bytes=1024)[:64] == u[64:128] + u[128:]).all()
    assert run("narrow_and_wide_copies", 1, 1, u=u, shared_bytes=24)[0] == 2 + 3 + 5


@pytest.mark.parametrize("flaw", [1, 2, 3])
def test_a_missing_wait_or_commit_gives_a_wrong_value(emulate, flaw):
    assert np.isnan(emulate("pipeline", 1, 64, flaw, np.arange(192.0), shared_bytes=1024)[:64]).all()


def test_a_block_finds_nothing_of_another_in_shared_memory(emulate):
    assert np.isnan(emulate("stale", 6, 1, shared_bytes=8)).all()


def test_a_thread_keeps_kilobytes_of_locals(emulate):
    assert (emulate("many_locals", 1, 1024) == 2 * np.arange(1024)).all()


RING = np.append(np.arange(320.0), 0)


def test_cooperative_blocks_wait_for_each_other(run):
    assert (run("rotate_blocks", 5, 64, u=RING, is_cooperative=True)[:-1] == np.roll(RING[:-1], -192)).all()


def test_cooperative_blocks_that_do_not_wait_give_a_wrong_value(emulate):
    assert (
        emulate("rotate_blocks", 5, 64, 1, RING, is_cooperative=True)[:-1] != np.roll(RING[:-1], -192)
    ).any()


@pytest.mark.parametrize(
    ("name", "shape", "flaw", "options", "message"),
    [
        ("two_roles", (1, 64), 1, {}, "has a barrier that some threads never reach"),
        ("early_exit", (1, 64), 1, {}, "has a barrier that some threads never reach"),
        *(("divergent", (2, 64), flaw, {}, "has a shuffle") for flaw in (1, 2, 3)),
        ("stray", (2, 64), 1, {}, "touched memory that is not the device's"),
        *(("stray", (2, 64), n, {"shared_bytes": 512}, "went outside its shared memory") for n in (2, 3, 4)),
        ("narrow_and_wide_copies", (1, 8), 1, {"shared_bytes": 24}, "touched memory at a misaligned"),
        ("rotate_blocks", (5, 64), 0, {"u": RING}, "spins for something that never happens"),
        ("rotate_blocks", (5, 64), 2, {"u": RING, "is_cooperative": True}, "spins for something"),
        ("stray", (1, 1025), 0, {}, "cannot have 1 blocks of 1025 threads"),
        ("stray", (265, 1024), 0, {"is_cooperative": True}, "cannot have 265 blocks resident"),
    ],
)
def test_a_fault_is_named_and_harms_no_later_launch(emulate, name, shape, flaw, options, message):
    with pytest.raises(RuntimeError, match=f"{name} {message}"):
        emulate(name, *shape, flaw, **options)
    assert (emulate("reverse", 2, 64, shared_bytes=512) == reversed_blocks(2, 64)).all()


def test_it_keeps_to_the_limits_of_the_card_that_it_stands_for(emulate):
    with emulate.hardware.standing_for("T4"):
        assert (emulate.hardware.architecture, emulate.hardware.resident_blocks(None, 256)) == ("sm_75", 160)
        with pytest.raises(RuntimeError, match="cannot have 70000 bytes of shared memory"):
            emulate("stray", 1, 32, shared_bytes=70_000)
    emulate("stray", 1, 32, shared_bytes=70_000)


def test_traffic_is_counted_in_sectors_for_launches_and_for_blocks(emulate):
    with emulate.hardware.counting() as traffic:
        for _ in range(2):
            emulate("every_block_reads_all", 6, 2, u=np.ones(100))
    assert traffic == Traffic(2 * 512, 2 * 96, 2 * 6 * 512, 2 * 6 * 32)
    with emulate.hardware.counting() as traffic:
        emulate("pipeline", 1, 64, u=np.ones(192), shared_bytes=1024)
        emulate("shuffles", 1, 64)
    assert (traffic.read, traffic.written) == (1536 + 512, 512 + 512)


@pytest.mark.parametrize("card", CARDS)
def test_nvrtc_compiles_the_primitives(card):
    if not os.environ.get("CI"):
        pytest.importorskip("cupy")
    ptx = nvrtc.compile_source(SOURCE, CARDS[card].architecture).ptx
    assert "barrier.sync 0" in ptx and ("cp.async.wait_group 1" in ptx) == (card != "T4")
