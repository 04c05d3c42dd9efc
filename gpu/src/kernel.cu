// Templates for the elementwise kernel and the reduction kernel. The host prepends the input types
// A, B and C; the output type Out; the type Work, in which FORMULA is computed; the number of
// INPUTS; and, for a reduction, its initial value START.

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

#ifdef START

// Reduces [outer, len, inner] to [outer, parts, inner]. A thread's elements lie `parts` apart, so
// that reads are coalesced and the order of summation is fixed.
struct Job {
  const A *in;
  Out *out;
  u64 outer, len, inner, parts;
  double divisor;
};

extern "C" __global__ void kernel(Job params) {
  EACH(at, params.outer * params.parts * params.inner) {
    u64 row = at / params.inner;
    const A *first = params.in + row / params.parts * params.len * params.inner + at % params.inner;
    Work total = START;
    for (u64 i = row % params.parts; i < params.len; i += params.parts) {
      total = formula(total, Work(first[i * params.inner]), 0, 0);
    }
    params.out[at] = Out(total / Work(params.divisor));
  }
}

#else

// Axes are listed innermost first. An input has a stride of 0 along an axis on which it is
// broadcast.
struct Job {
  const A *a;
  const B *b;
  const C *c;
  Out *out;
  double k;
  u64 len, axes;
  struct {
    u64 len, strides[3];
  } axis[8];
};

extern "C" __global__ void kernel(Job params) {
  EACH(at, params.len) {
    u64 from[3] = {0, 0, 0}, rest = at;
    for (u64 i = 0; i < params.axes; i++) {
      u64 index = rest;
      if (i + 1 < params.axes) {
        rest /= params.axis[i].len;
        index -= rest * params.axis[i].len;
      }
      for (int input = 0; input < INPUTS; input++) {
        from[input] += index * params.axis[i].strides[input];
      }
    }
    Work a = Work(params.a[from[0]]);
    Work b = INPUTS > 1 ? Work(params.b[from[1]]) : a;
    Work c = INPUTS > 2 ? Work(params.c[from[2]]) : a;
    params.out[at] = Out(formula(a, b, c, Work(params.k)));
  }
}

#endif
