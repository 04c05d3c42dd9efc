// Combines up to 8 vectors in order. A thread loads its element of each before it uses any, so
// vectors on different GPUs are read over all their links at once. More vectors take several
// launches, which pass their total on in `partial`.
struct Job {
  const A *in[8];
  Work *partial;
  Out *out;
  u64 count, len, is_first, is_last;
  double divisor;
};

extern "C" __global__ void kernel(Job params) {
  EACH(at, params.len) {
    Work values[8];
#pragma unroll
    for (u64 i = 0; i < 8; i++) {
      values[i] = i < params.count ? Work(params.in[i][at]) : Work(0);
    }
    Work total = params.is_first ? values[0] : formula(params.partial[at], values[0], 0, 0);
#pragma unroll
    for (u64 i = 1; i < 8; i++) {
      if (i < params.count) total = formula(total, values[i], 0, 0);
    }
    if (!params.is_last) {
      params.partial[at] = total;
    } else {
      params.out[at] = Out(params.divisor == 1 ? total : Work(total / Work(params.divisor)));
    }
  }
}
