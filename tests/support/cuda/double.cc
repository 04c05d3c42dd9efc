// Stands in for libcuda, libnvrtc and libcublas in tests.
//
// It is stricter than they are. Work on a stream is done late, by another thread. Device addresses
// cannot be followed by the processor, a copy out of bounds aborts, and a call with no context fails.
// There is no call that synchronises the device. Kernels are compiled as host C++.
//
// CUDA_DOUBLE may hold `no-ipc`; and `peer-memory`, with which the kernel can pin device addresses.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <condition_variable>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace {

using u64 = unsigned long long;
using Lock = std::unique_lock<std::mutex>;

enum {
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  INVALID_CONTEXT = 201,
  NOT_READY = 600,
  ALREADY_REGISTERED = 712,
  NOT_SUPPORTED = 801,
};
const size_t TOTAL = 1 << 30;
const int DEVICES = 2;

bool is_set(const char *word) { return getenv("CUDA_DOUBLE") && strstr(getenv("CUDA_DOUBLE"), word); }

void insist(bool is_so, const char *what) {
  if (is_so) return;
  fprintf(stderr, "CUDA double: %s\n", what);
  abort();
}

// A context is its device's ordinal, plus one.
thread_local std::vector<size_t> contexts;
#define NEED_CONTEXT \
  if (contexts.empty()) return INVALID_CONTEXT

struct Allocation {
  char *bytes;
  size_t len;
  int fd;
  bool is_imported;
};

// Never destroyed, since threads outlive main.
std::mutex &memory = *new std::mutex;
auto &allocations = *new std::map<u64, Allocation>;
auto &pinned = *new std::map<char *, size_t>;
size_t used;

char *find(u64 address, size_t len) {
  Lock lock(memory);
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return nullptr;
  auto &[base, it] = *--after;
  return address + len <= base + it.len ? it.bytes + (address - base) : nullptr;
}

char *bytes(u64 address, size_t len) {
  char *found = find(address, len);
  insist(found, "a range is not in device memory");
  return found;
}

bool is_partly_pinned(const void *host, size_t len) {
  Lock lock(memory);
  for (char *start = (char *)host; auto [other, size] : pinned)
    if (start < other + size && other < start + len) return start < other || start + len > other + size;
  return false;
}

u64 map(int fd, size_t len, bool is_imported) {
  auto with = [&](int protection) { return (char *)mmap(nullptr, len, protection, MAP_SHARED, fd, 0); };
  u64 address = (u64)with(is_set("peer-memory") ? PROT_READ | PROT_WRITE : PROT_NONE);
  Lock lock(memory);
  allocations[address] = {with(PROT_READ | PROT_WRITE), len, fd, is_imported};
  return address;
}

size_t unmap(u64 address) {
  Lock lock(memory);
  Allocation it = allocations.at(address);
  // An importer holds a shared lock.
  insist(it.is_imported || flock(it.fd, LOCK_EX | LOCK_NB) == 0, "memory is freed that another process has open");
  allocations.erase(address);
  munmap((void *)address, it.len);
  munmap(it.bytes, it.len);
  close(it.fd);
  return it.len;
}

struct Stream {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> work;
  u64 queued = 0, done = 0;
  bool is_capturing = false;

  Stream() {
    std::thread([this] {
      for (Lock lock(mutex);; done++, changed.notify_all()) {
        changed.wait(lock, [&] { return !work.empty(); });
        auto next = std::move(work.front());
        work.pop_front();
        lock.unlock();
        usleep(200);
        next();
        lock.lock();
      }
    }).detach();
  }

  int add(std::function<void()> next) {
    NEED_CONTEXT;
    Lock lock(mutex);
    work.push_back(std::move(next));
    queued++;
    changed.notify_all();
    return 0;
  }

  u64 end() {
    Lock lock(mutex);
    return queued;
  }

  bool has_passed(u64 until) {
    Lock lock(mutex);
    return done >= until;
  }

  void finish(u64 until) {
    Lock lock(mutex);
    changed.wait(lock, [&] { return done >= until; });
  }
};

auto &streams = *new std::vector<Stream *>;

std::vector<Stream *> all_streams() {
  Lock lock(memory);
  return streams;
}

// The handles 0 and 1 are the default stream.
Stream *of(Stream *handle) {
  static Stream *usual = [] {
    Lock lock(memory);
    return streams.emplace_back(new Stream);
  }();
  return (size_t)handle > 1 ? handle : usual;
}

// Some streams, each with how much of its work comes before the event.
using Event = std::vector<std::pair<Stream *, u64>>;

struct Handle {
  int pid, fd;
  size_t len;
  char unused[48];
};

struct Module {
  size_t job_size;
  void (*run)(void *job, unsigned blocks, unsigned threads);
};

struct Unit {
  std::string source, result;
};

const char *BEFORE = R"(
#define __device__
#define __global__
#define __float_as_uint(x) __builtin_bit_cast(unsigned, x)
#define __uint_as_float(x) __builtin_bit_cast(float, x)
extern "C" double ceil(double), cos(double), erf(double), exp(double), expm1(double), fabs(double),
    floor(double), log(double), log1p(double), pow(double, double), sin(double), sqrt(double), tanh(double);
static thread_local struct { unsigned x; } blockIdx, blockDim, threadIdx, gridDim;
)";

const char *AFTER = R"(
static void run(void *job, unsigned blocks, unsigned threads) {
  gridDim.x = blocks, blockDim.x = threads;
  for (blockIdx.x = blocks; blockIdx.x-- > 0;)
    for (threadIdx.x = threads; threadIdx.x-- > 0;) kernel(*(Job *)job);
}
struct Module { unsigned long job_size; decltype(&run) run_; } module = {sizeof(Job), run};
)";

double get(const char *matrix, int dtype, size_t at) {
  if (dtype == 14) return __builtin_bit_cast(float, (unsigned)((uint16_t *)matrix)[at] << 16);
  return dtype == 0 ? ((float *)matrix)[at] : dtype == 1 ? ((double *)matrix)[at] : (double)((_Float16 *)matrix)[at];
}

void set(char *matrix, int dtype, size_t at, double value) {
  if (dtype == 0) ((float *)matrix)[at] = value;
  if (dtype == 1) ((double *)matrix)[at] = value;
  if (dtype == 2) ((_Float16 *)matrix)[at] = value;
  if (dtype == 14) ((uint16_t *)matrix)[at] = (__builtin_bit_cast(unsigned, (float)value) + 0x8000) >> 16;
}

}  // namespace

extern "C" {

int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int *version) { return *version = 12080, 0; }
int cuGetErrorString(int error, const char **text) {
  return *text = error == NOT_SUPPORTED ? "operation not supported" : "refused by the double", 0;
}
int cuDeviceGetCount(int *count) { return *count = DEVICES, 0; }
int cuDeviceGet(int *device, int index) { return *device = index, 0; }
int cuDeviceGetName(char *name, int len, int device) { return snprintf(name, len, "Double %d", device), 0; }
int cuDeviceGetPCIBusId(char *id, int len, int device) { return snprintf(id, len, "0000:%02X:00.0", device + 1), 0; }
int cuDeviceGetAttribute(int *value, int attribute, int) { return *value = attribute == 75 ? 9 : 0, 0; }
int cuDevicePrimaryCtxRetain(size_t *context, int device) { return *context = device + 1, 0; }
int cuDevicePrimaryCtxRelease_v2(int) { return 0; }
int cuCtxPushCurrent_v2(size_t context) { return contexts.push_back(context), 0; }
int cuCtxGetDevice(int *device) {
  NEED_CONTEXT;
  return *device = contexts.back() - 1, 0;
}
int cuThreadExchangeStreamCaptureMode(int *mode) {
  static thread_local int own = 0;
  return std::swap(own, *mode), 0;
}
int cuCtxPopCurrent_v2(void **) { return insist(!contexts.empty(), "no context is there to pop"), contexts.pop_back(), 0; }

int cuMemGetInfo_v2(size_t *free, size_t *total) {
  NEED_CONTEXT;
  Lock lock(memory);
  return *free = TOTAL - used, *total = TOTAL, 0;
}

int cuMemAlloc_v2(u64 *address, size_t len) {
  NEED_CONTEXT;
  {
    Lock lock(memory);
    if (len > TOTAL - used) return OUT_OF_MEMORY;
    used += len;
  }
  int fd = memfd_create("gpu", MFD_CLOEXEC);
  insist(ftruncate(fd, len) == 0, "no memory can be had");
  *address = map(fd, len, false);
  memset(bytes(*address, len), 0xa5, std::min(len, size_t(8) << 20));
  return 0;
}

int cuMemFree_v2(u64 address) {
  NEED_CONTEXT;
  for (Stream *stream : all_streams()) stream->finish(stream->end());
  size_t len = unmap(address);
  Lock lock(memory);
  return used -= len, 0;
}

int cuMemGetAddressRange_v2(u64 *base, size_t *len, u64 address) {
  NEED_CONTEXT;
  Lock lock(memory);
  return *base = address, *len = allocations.at(address).len, 0;
}

int cuMemGetHandleForAddressRange(int *fd, u64 address, size_t, int, u64) {
  NEED_CONTEXT;
  Lock lock(memory);
  // It is no dma-buf, so a NIC refuses it.
  return *fd = dup(allocations.at(address).fd), 0;
}

int cuFlushGPUDirectRDMAWrites(int target, int scope) {
  NEED_CONTEXT;
  return target == 0 && scope == 200 ? 0 : INVALID_VALUE;
}

int cuIpcGetMemHandle(Handle *handle, u64 address) {
  NEED_CONTEXT;
  Lock lock(memory);
  Allocation &it = allocations.at(address);
  return *handle = {getpid(), it.fd, it.len, {}}, 0;
}

int cuIpcOpenMemHandle_v2(u64 *address, Handle handle, unsigned) {
  NEED_CONTEXT;
  if (is_set("no-ipc")) return NOT_SUPPORTED;
  std::string path = "/proc/" + std::to_string(handle.pid) + "/fd/" + std::to_string(handle.fd);
  int fd = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (fd < 0 || flock(fd, LOCK_SH) != 0) return INVALID_VALUE;
  return *address = map(fd, handle.len, true), 0;
}

int cuIpcCloseMemHandle(u64 address) {
  NEED_CONTEXT;
  return unmap(address), 0;
}

int cuMemHostRegister_v2(char *start, size_t len, unsigned) {
  NEED_CONTEXT;
  Lock lock(memory);
  for (auto [other, size] : pinned)
    if (start < other + size && other < start + len) return ALREADY_REGISTERED;
  return pinned[start] = len, 0;
}

int cuMemHostUnregister(char *start) {
  NEED_CONTEXT;
  Lock lock(memory);
  insist(msync(start, 1, MS_ASYNC) == 0, "pinned memory was unmapped");
  return insist(pinned.erase(start), "memory that is not pinned is unpinned"), 0;
}

int cuStreamCreate(Stream **stream, unsigned flags) {
  NEED_CONTEXT;
  insist(flags == 1, "a stream would wait for the default one");
  Lock lock(memory);
  return streams.push_back(*stream = new Stream), 0;
}

int cuStreamDestroy_v2(Stream *) { return 0; }
int cuStreamSynchronize(Stream *stream) { return of(stream)->finish(of(stream)->end()), 0; }
int cuStreamQuery(Stream *stream) { return of(stream)->has_passed(of(stream)->end()) ? 0 : NOT_READY; }
int cuStreamBeginCapture_v2(Stream *stream, int) { return stream->is_capturing = true, 0; }
int cuStreamIsCapturing(Stream *stream, int *status) { return *status = of(stream)->is_capturing, 0; }

int cuEventCreate(Event **event, unsigned) {
  NEED_CONTEXT;
  return *event = new Event, 0;
}

int cuEventDestroy_v2(Event *event) { return delete event, 0; }
int cuEventRecord(Event *event, Stream *stream) { return *event = {{of(stream), of(stream)->end()}}, 0; }

int cuCtxRecordEvent(size_t, Event *event) {
  event->clear();
  for (Stream *stream : all_streams()) event->emplace_back(stream, stream->end());
  return 0;
}

int cuEventQuery(Event *event) {
  for (auto [stream, until] : *event)
    if (!stream->has_passed(until)) return NOT_READY;
  return 0;
}

int cuStreamWaitEvent(Stream *stream, Event *event, unsigned) {
  return of(stream)->add([recorded = *event] {
    for (auto [other, until] : recorded) other->finish(until);
  });
}

int cuCtxWaitEvent(size_t, Event *event) {
  for (Stream *stream : all_streams()) cuStreamWaitEvent(stream, event, 0);
  return 0;
}

int cuMemcpyHtoDAsync_v2(u64 to, const void *from, size_t len, Stream *stream) {
  if (is_partly_pinned(from, len)) return INVALID_VALUE;
  return of(stream)->add([=] { memcpy(bytes(to, len), from, len); });
}

int cuMemcpyDtoHAsync_v2(void *to, u64 from, size_t len, Stream *stream) {
  if (is_partly_pinned(to, len)) return INVALID_VALUE;
  return of(stream)->add([=] { memcpy(to, bytes(from, len), len); });
}

int cuMemcpyDtoDAsync_v2(u64 to, u64 from, size_t len, Stream *stream) {
  return of(stream)->add([=] { memcpy(bytes(to, len), bytes(from, len), len); });
}

int cuMemsetD8Async(u64 to, unsigned char value, size_t len, Stream *stream) {
  return of(stream)->add([=] { memset(bytes(to, len), value, len); });
}

int cuLaunchHostFunc(Stream *stream, void (*function)(void *), void *argument) {
  return of(stream)->add([=] { function(argument); });
}

int cuModuleLoadData(Module **module, const char *path) {
  NEED_CONTEXT;
  void *library = dlopen(path, RTLD_NOW);
  insist(library, "a kernel cannot be loaded");
  return *module = (Module *)dlsym(library, "module"), 0;
}

int cuModuleUnload(Module *) { return 0; }
int cuModuleGetFunction(Module **function, Module *module, const char *) { return *function = module, 0; }

int cuLaunchKernel(Module *function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                   unsigned, Stream *stream, u64 **arguments, void **) {
  if (blocks == 0 || threads > 1024) return INVALID_VALUE;
  std::vector<u64> job(arguments[0], arguments[0] + function->job_size / 8);
  for (u64 &word : job)
    if (char *found = find(word, 0)) word = (u64)found;
  return of(stream)->add([=]() mutable { function->run(job.data(), blocks, threads); });
}

int nvrtcGetNumSupportedArchs(int *count) { return *count = 1, 0; }
int nvrtcGetSupportedArchs(int *all) { return *all = 90, 0; }
int nvrtcCreateProgram(Unit **unit, const char *source, const char *, int, void *, void *) {
  return *unit = new Unit{std::string(BEFORE) + source + AFTER, ""}, 0;
}

// The image is the path of a library, which is kept beside this one.
int nvrtcCompileProgram(Unit *unit, int, const char **) {
  Dl_info self;
  dladdr((void *)nvrtcCompileProgram, &self);
  std::string path = unit->result = self.dli_fname + ("." + std::to_string(std::hash<std::string>()(unit->source)));
  if (access(path.c_str(), F_OK) == 0) return 0;
  std::string draft = path + "." + std::to_string(gettid()), quoted = "'";
  for (char letter : draft) quoted += letter == '\'' ? "'\\''" : std::string(1, letter);
  FILE *compiler = popen(("c++ -x c++ -shared -fPIC -nostdlib - -lgcc -lm -o " + quoted + "'").c_str(), "we");
  fputs(unit->source.c_str(), compiler);
  return pclose(compiler) != 0 || rename(draft.c_str(), path.c_str()) != 0;
}

int nvrtcDestroyProgram(Unit **unit) { return delete *unit, 0; }
#define RESULT(what)                                                                           \
  int nvrtcGet##what##Size(Unit *unit, size_t *len) { return *len = unit->result.size() + 1, 0; } \
  int nvrtcGet##what(Unit *unit, char *out) { return strcpy(out, unit->result.c_str()), 0; }
RESULT(ProgramLog)
RESULT(CUBIN)
RESULT(PTX)

int cublasCreate_v2(Stream ***session) { return *session = new Stream *, contexts.empty(); }
int cublasDestroy_v2(Stream **session) { return delete session, 0; }
int cublasSetMathMode(Stream **, int mode) { return mode != 16; }
int cublasSetStream_v2(Stream **session, Stream *stream) { return *session = stream, 0; }

int cublasGemmStridedBatchedEx(Stream **session, int turn_a, int turn_b, int m, int n, int k, const char *alpha,
                               u64 a, int dtype, int lda, long long stride_a, u64 b, int dtype_b, int ldb,
                               long long stride_b, const char *beta, u64 c, int dtype_c, int ldc,
                               long long stride_c, int count, int compute, int) {
  const int INVALID = 7, is_double = dtype == 1, width = is_double ? 8 : dtype == 0 ? 4 : 2;
  if (lda < (turn_a ? k : m) || ldb < (turn_b ? n : k) || ldc < m) return INVALID;
  if (dtype_b != dtype || dtype_c != dtype || compute != (is_double ? 70 : 68)) return INVALID;
  if (get(alpha, is_double, 0) != 1 || get(beta, is_double, 0) != 0) return INVALID;
  return (*session)->add([=] {
    for (long long at = 0; at < count; at++) {
      char *left = bytes(a + at * stride_a * width, (size_t)m * k * width);
      char *right = bytes(b + at * stride_b * width, (size_t)n * k * width);
      char *out = bytes(c + at * stride_c * width, (size_t)m * n * width);
      for (size_t i = 0; i < (size_t)m; i++)
        for (size_t j = 0; j < (size_t)n; j++) {
          double sum = 0;
          for (size_t l = 0; l < (size_t)k; l++)
            sum += get(left, dtype, turn_a ? l + i * lda : i + l * lda) *
                   get(right, dtype, turn_b ? j + l * ldb : l + j * ldb);
          set(out, dtype, i + j * ldc, sum);
        }
    }
  });
}
}
