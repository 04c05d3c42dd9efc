// What comes before every kernel. The host prepends the input types A, B and C; the output type Out;
// the type Work, in which FORMULA is computed; the number of INPUTS; and, for a fold, its initial
// value START.

typedef unsigned long long u64;

struct Half {
  unsigned short bits;
  __device__ Half(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    bits = __builtin_bit_cast(unsigned short, (_Float16)value);
#endif
  }
  __device__ operator float() const {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    return __builtin_bit_cast(_Float16, bits);
#endif
  }
};

struct BFloat16 {
  unsigned short bits;
  // Rounds to nearest, ties to even.
  __device__ BFloat16(float value) {
    unsigned all = __float_as_uint(value);
    bits = value != value ? 0x7fc0 : (all + 0x7fff + (all >> 16 & 1)) >> 16;
  }
  __device__ operator float() const { return __uint_as_float((unsigned)bits << 16); }
};

// These propagate NaN.
__device__ inline Work greater(Work a, Work b) { return a > b || a != a ? a : b; }
__device__ inline Work lesser(Work a, Work b) { return a < b || a != a ? a : b; }

__device__ inline Work formula(Work a, Work b, Work c, Work k) { return FORMULA; }

#define EACH(at, count)                                                   \
  for (u64 at = blockIdx.x * (u64)blockDim.x + threadIdx.x; at < (count); \
       at += gridDim.x * (u64)blockDim.x)
