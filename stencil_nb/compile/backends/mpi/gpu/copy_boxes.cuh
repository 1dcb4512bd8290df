// Pack boxes of one array into messages, or unpack them. An order is a row of `table_layout.Order`.
#ifndef STENCIL_ELEMENT
#define STENCIL_ELEMENT(pointer) (pointer)
#endif

struct Order {
    long long kind, other, buffer, offset, bytes, rows, row_stride, planes, plane_stride;
};

template <class Word> __device__ void copy_box(char* memory, Order order, bool is_pack, int block, int blocks) {
    const long long length = order.bytes / sizeof(Word), words = length * order.rows * order.planes;
    for (long long k = block * blockDim.x + threadIdx.x; k < words; k += blocks * blockDim.x) {
        const long long row = k / length;
        char* const start = memory + order.offset + row / order.rows * order.plane_stride;
        Word* const own = STENCIL_ELEMENT((Word*)(start + row % order.rows * order.row_stride) + k % length);
        Word* const sent = STENCIL_ELEMENT((Word*)order.other + k);
        *(is_pack ? sent : own) = *(is_pack ? own : sent);
    }
}

// Each order has so many blocks.
extern "C" __global__ void __launch_bounds__(256) copy_boxes(char* memory, const Order* orders, int blocks, int is_pack)
{
    const Order order = orders[blockIdx.x / blocks];
    const long long bits = order.other | order.offset | order.bytes | order.row_stride | order.plane_stride;
    if (bits % 8 == 0) copy_box<long long>(memory, order, is_pack, blockIdx.x % blocks, blocks);
    else if (bits % 4 == 0) copy_box<int>(memory, order, is_pack, blockIdx.x % blocks, blocks);
    else copy_box<char>(memory, order, is_pack, blockIdx.x % blocks, blocks);
}
