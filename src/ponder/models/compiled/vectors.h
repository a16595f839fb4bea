// Vectors as wide as the processor's, for the loops that gcc does not vectorise well by itself.
#include "numbers.h"

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
typedef float vector __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(LANES * 4), aligned(2), may_alias));

#define UNROLLED(index, count) _Pragma("GCC unroll 16") EACH(index, count)

// Without `volatile`, gcc loads a vector again for every product that it is in.
static inline vector load_once(const float *x) { return *(const volatile vector *)x; }

// The even blocks of `size` lanes, or the odd ones, from two vectors in turn.
static inline vector interleave(vector a, vector b, int size, int odd) {
    words lanes;
    UNROLLED(i, LANES) lanes[i] = (i & size ? LANES : 0) + (i & ~size) + odd * size;
    return __builtin_shuffle(a, b, lanes);
}

// Of a square of LANES rows, whose strides are given.
static inline void transpose(float *to, i64 to_stride, const float *from, i64 from_stride) {
    vector rows[LANES], next[LANES];
    UNROLLED(i, LANES) rows[i] = *(const vector *)(from + i * from_stride);
    UNROLLED(round, __builtin_ctz(LANES)) {
        int size = LANES / 2 >> round;
        UNROLLED(i, LANES) next[i] = interleave(rows[i & ~size], rows[i | size], size, (i & size) > 0);
        UNROLLED(i, LANES) rows[i] = next[i];
    }
    UNROLLED(i, LANES) *(vector *)(to + i * to_stride) = rows[i];
}
