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
