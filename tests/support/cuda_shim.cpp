// Runs dpp.cu on a CPU, for tests. Each CUDA thread is a fiber that yields at barriers.
//
// A warp runs as far ahead of the others as its barriers allow, and alternate launches take blocks,
// warps and lanes in opposite orders, so a missing barrier shows as a wrong result.

#include <math.h>
#include <string.h>
#include <ucontext.h>

#include <memory>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("shared_memory")))
#define __align__(bytes) __attribute__((aligned(bytes)))

struct alignas(16) float4 { float x, y, z, w; };
struct Index { unsigned x, y; };
extern char __start_shared_memory[], __stop_shared_memory[];  // from the linker
static Index threadIdx, blockIdx, blockDim, gridDim;

namespace shim {
enum State { kDiverged, kAtWarpBarrier, kAtBlockBarrier, kDone };
using Place = void* [5];  // for the compiler's own jumps, which sanitizers do not intercept
constexpr size_t kStack = 64 << 10;
struct Fiber {
  Place place;
  State state;
  bool started;
  unsigned exchanges;
  std::unique_ptr<char[]> stack;
};
static Fiber fibers[1024];
static Place scheduler;
static unsigned mailboxes[2][1024];

__attribute__((noipa)) static void jump(Place place) { __builtin_longjmp(place, 1); }

__attribute__((noipa)) static void wait(State state) {
  fibers[threadIdx.x].state = state;
  if (!__builtin_setjmp(fibers[threadIdx.x].place)) jump(scheduler);
}

// Every lane's value, once the whole warp has arrived.
static const unsigned* exchange(unsigned value) {
  unsigned* mailbox = mailboxes[fibers[threadIdx.x].exchanges++ % 2];
  mailbox[threadIdx.x] = value;
  wait(kAtWarpBarrier);
  return mailbox + threadIdx.x / 32 * 32;
}
}  // namespace shim

static void __syncthreads() { shim::wait(shim::kAtBlockBarrier); }
static float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
static float rsqrtf(float x) { return 1.0f / sqrtf(x); }
static int __ffs(unsigned bits) { return __builtin_ffs(bits); }

static unsigned __float_as_uint(float value) {
  unsigned bits;
  memcpy(&bits, &value, 4);
  return bits;
}

template <class T>
static T __shfl_xor_sync(unsigned, T value, int offset) {
  unsigned bits;
  memcpy(&bits, &value, 4);
  bits = shim::exchange(bits)[threadIdx.x % 32 ^ offset];
  memcpy(&value, &bits, 4);
  return value;
}

static unsigned __ballot_sync(unsigned, bool condition) {
  const unsigned* votes = shim::exchange(condition);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= votes[lane] << lane;
  return bits;
}

#if __CUDA_ARCH__ >= 800
static unsigned __reduce_max_sync(unsigned, unsigned value) {
  const unsigned* values = shim::exchange(value);
  for (int lane = 0; lane < 32; ++lane) value = values[lane] > value ? values[lane] : value;
  return value;
}
#endif

static void atomicMax(unsigned long long* target, unsigned long long value) {
  if (value > *target) *target = value;
}

#include KERNELS  // dpp.cu, or a file that includes it

namespace shim {
static void (*kernel)(Selection, int);
static Selection selection;
static int step;
static bool backwards;

static unsigned ordered(unsigned n, unsigned count) { return backwards ? count - 1 - n : n; }

static void run_thread() {
  for (;;) {  // a fiber is made once and serves every block
    kernel(selection, step);
    wait(kDone);
  }
}

__attribute__((noipa)) static void resume(unsigned thread) {
  threadIdx.x = thread;
  Fiber& fiber = fibers[thread];
  if (__builtin_setjmp(scheduler)) return;
  if (fiber.started) jump(fiber.place);
  fiber.started = true;
  fiber.stack.reset(new char[kStack]);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack.get(), 0, kStack};
  makecontext(&context, run_thread, 0);
  setcontext(&context);
}

// Runs a warp to the next block barrier or to its end. kDiverged if its lanes disagree.
static State run_warp(unsigned first) {
  for (;;) {
    for (unsigned n = 0; n < 32; ++n) resume(first + ordered(n, 32));
    const State state = fibers[first].state;
    for (unsigned lane = 1; lane < 32; ++lane)
      if (fibers[first + lane].state != state) return kDiverged;
    if (state != kAtWarpBarrier) return state;
  }
}

static bool run_block() {
  const unsigned warps = blockDim.x / 32;
  memset(__start_shared_memory, 0xff, __stop_shared_memory - __start_shared_memory);
  for (unsigned thread = 0; thread < blockDim.x; ++thread) fibers[thread].exchanges = 0;
  for (;;) {
    unsigned done = 0;
    for (unsigned n = 0; n < warps; ++n) {
      const State state = run_warp(32 * ordered(n, warps));
      if (state == kDiverged) return false;
      done += state == kDone;
    }
    if (done) return done == warps;
  }
}
}  // namespace shim

extern "C" int selection_size() { return sizeof(Selection); }

// Returns false if some threads reach a barrier that others of their warp or block do not.
extern "C" bool launch(void (*kernel)(Selection, int), unsigned blocks, unsigned tiles,
                       unsigned threads, const void* selection, int step) {
  shim::kernel = kernel;
  memcpy(&shim::selection, selection, sizeof(Selection));
  shim::step = step;
  shim::backwards = !shim::backwards;
  gridDim = {blocks, tiles};
  blockDim = {threads, 1};
  for (unsigned n = 0; n < blocks * tiles; ++n) {
    const unsigned block = shim::ordered(n, blocks * tiles);
    blockIdx = {block % blocks, block / blocks};
    if (!shim::run_block()) {
      for (shim::Fiber& fiber : shim::fibers) fiber.started = false;
      return false;
    }
  }
  return true;
}
