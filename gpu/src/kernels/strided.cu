// Copies between a strided array and row-major order, in words of type A. Axes are listed innermost
// first, and their strides count words.
struct Job {
  A *array;
  A *packed;
  u64 len, axes, is_packing;
  struct {
    u64 len;
    long long stride;
  } axis[16];
};

extern "C" __global__ void kernel(Job params) {
  EACH(at, params.len) {
    long long offset = 0;
    u64 rest = at;
    for (u64 i = 0; i < params.axes; i++) {
      offset += (long long)(rest % params.axis[i].len) * params.axis[i].stride;
      rest /= params.axis[i].len;
    }
    if (params.is_packing) {
      params.packed[at] = params.array[offset];
    } else {
      params.array[offset] = params.packed[at];
    }
  }
}
