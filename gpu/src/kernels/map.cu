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
