// Weights in 4 bits, as bitsandbytes stores them: each names one of 16 levels, and BLOCK neighbours share a scale.
// A scale in turn names one of 256 levels, and 256 neighbours share a factor. The high half of a byte comes first.
enum { BLOCK = 64 };
typedef struct { const uint8_t *codes, *scales; const float *levels, *scale_levels, *factors; float offset; } Nibbles;

static inline void unpack(number *to, const Nibbles *from, i64 block) {
    float scale = from->scale_levels[from->scales[block]] * from->factors[block >> 8] + from->offset;
    const uint8_t *codes = from->codes + block * BLOCK / 2;
    vector low = *(const vector *)from->levels * scale, high = *(const vector *)(from->levels + 16 - LANES) * scale;
#if BYTES == 2
    __m512i table = (__m512i)_mm512_cvtne2ps_pbh(high, low);  // twice over, so that an index's fifth bit is ignored
    UNROLLED(i, 2) {
        words bytes = (words)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)(codes + 16 * i)));
        _mm512_storeu_si512(to + 32 * i, _mm512_permutexvar_epi16((__m512i)(bytes >> 4 | bytes << 16), table));
    }
#elif LANES < 8
    EACH(i, BLOCK) to[i] = from->levels[codes[i / 2] >> 4 * (~i & 1) & 15] * scale;
#else
    words eights = {0}, which, shifts;
    memcpy(&eights, codes, BLOCK / 2);
    UNROLLED(i, BLOCK / LANES) {
        UNROLLED(lane, LANES) which[lane] = (i * LANES + lane) / 8, shifts[lane] = 4 * (lane % 8 ^ 1);
        ((vector *)to)[i] = __builtin_shuffle(low, high, __builtin_shuffle(eights, which) >> shifts);
    }
#endif
}

// Each weight takes the nearest level, as bitsandbytes rounds: `bounds` are the 15 points between the levels.
void quantise(uint8_t *codes, float *scales, const number *weights, const float *bounds, i64 blocks) {
#pragma omp parallel for
    EACH(block, blocks) {
        const number *x = weights + block * BLOCK;
        float top = 0, unit[BLOCK];
        int levels[BLOCK] = {0};
#pragma omp simd reduction(max : top)
        EACH(i, BLOCK) top = MAX(top, fabsf(wide(x[i])));
        SIMD(i, BLOCK) unit[i] = wide(x[i]) * (1 / MAX(top, 1e-38f));
        EACH(bound, 15) SIMD(i, BLOCK) levels[i] += unit[i] > bounds[bound];
        SIMD(i, BLOCK / 2) codes[block * BLOCK / 2 + i] = levels[2 * i] << 4 | levels[2 * i + 1];
        scales[block] = top;
    }
}
