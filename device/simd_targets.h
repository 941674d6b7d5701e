#pragma once

// Include this before any Highway header. It limits the instruction sets that each SIMD file is
// compiled for to AVX-512 (with and without bfloat16), AVX2 and the portable baseline.
#define HWY_DISABLED_TARGETS (HWY_SSE4 | HWY_AVX3_DL | MESHTRAIN_UNSIZED_OR_NEW_TARGETS)

#if __has_include(<hwy/auto_tune.h>)  // Highway 1.3, which brought AVX10
#define MESHTRAIN_UNSIZED_OR_NEW_TARGETS (HWY_SVE | HWY_SVE2 | HWY_AVX10_2)
#else
#define MESHTRAIN_UNSIZED_OR_NEW_TARGETS (HWY_SVE | HWY_SVE2)
#endif
