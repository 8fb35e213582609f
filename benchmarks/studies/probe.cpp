// Prints this machine's ceilings as JSON: `probe THREADS`. Each is the best of many tries.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__AVX512BW__)
#include <immintrin.h>
#define VECTOR_BYTES 64
#define INTRINSIC(name) _mm512_##name
#define IN_REGISTER "+v"
using Native = __m512i;
#elif defined(__AVX2__)
#include <immintrin.h>
#define VECTOR_BYTES 32
#define INTRINSIC(name) _mm256_##name
#define IN_REGISTER "+x"
using Native = __m256i;
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#define VECTOR_BYTES 16
#define IN_REGISTER "+w"
#else
#error "The probe needs AVX2, or NEON with dot products"
#endif

typedef float Floats __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t Ints __attribute__((vector_size(VECTOR_BYTES)));

// Independent sums, enough to hide the latency of every unit while fitting the registers.
constexpr int SUMS = VECTOR_BYTES == 32 ? 12 : 24;
constexpr long ITERATIONS = 2'000'000;
// Far larger than any cache.
constexpr size_t MEMORY_BYTES = size_t(1) << 30;

static Floats multiply_add(Floats sum, Floats a, Floats b) { return sum + a * b; }

static Ints multiply_add(Ints sum, Ints a, Ints b) {
#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && VECTOR_BYTES == 32)
  return Ints(INTRINSIC(dpbusd_epi32)(Native(sum), Native(a), Native(b)));
#elif defined(__AVX2__)
  // A real kernel must also widen these sums, so it stays below this.
  return Ints(INTRINSIC(add_epi16)(Native(sum), INTRINSIC(maddubs_epi16)(Native(sum), Native(b))));
#else
  return Ints(vdotq_s32(int32x4_t(sum), int8x16_t(a), int8x16_t(b)));
#endif
}

template <class Vector>
static void multiply() {
  Vector sums[SUMS] = {}, a = Vector{} + 1, b = Vector{} + 1;
  for (long i = 0; i < ITERATIONS; i++) {
#pragma GCC unroll 24
    for (int s = 0; s < SUMS; s++) {
      // The empty statements keep the compiler from hoisting or merging the products.
      asm volatile("" : IN_REGISTER(a));
      Vector sum = multiply_add(sums[s], a, b);
      asm volatile("" : IN_REGISTER(sum));
      sums[s] = sum;
    }
  }
}

// One core reaches its limit only with several streams or with prefetching; which is best depends on the processor.
static void read_memory(const char* data, size_t bytes, int streams, int ahead) {
  size_t stride = bytes / streams / 4096 * 4096;
  Ints seen = {};
  for (size_t at = 0; at < stride; at += 64) {
    for (int stream = 0; stream < streams; stream++) {
      const char* line = data + stream * stride + at;
      if (ahead) __builtin_prefetch(line + ahead, 0, 2);
      seen ^= *reinterpret_cast<const Ints*>(line);
    }
  }
  asm volatile("" : IN_REGISTER(seen));
}

template <class Work>
static double least_seconds(int threads, int tries, Work work) {
  double least = 1e9;
  while (tries--) {
    auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> team;
    for (int self = 0; self < threads; self++) team.emplace_back(work, self);
    for (auto& thread : team) thread.join();
    least = std::min(least, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return least;
}

int main(int, char** arguments) {
  int threads = std::atoi(arguments[1]);
  char* memory = static_cast<char*>(std::aligned_alloc(1 << 21, MEMORY_BYTES));
#ifdef MADV_HUGEPAGE
  madvise(memory, MEMORY_BYTES, MADV_HUGEPAGE);
#endif
  std::memset(memory, 1, MEMORY_BYTES);
  size_t share = MEMORY_BYTES / threads / 4096 * 4096;
  double reading = 1e9;
  for (int streams : {1, 2, 4, 8, 16}) {
    for (int ahead : {0, 1024, 4096}) {
      auto work = [=](int self) { read_memory(memory + self * share, share, streams, ahead); };
      reading = std::min(reading, least_seconds(threads, 2, work));
    }
  }
  // A multiplication and an addition for each byte of each vector.
  double operations = 2.0 * VECTOR_BYTES * SUMS * ITERATIONS * threads;
  std::printf("{\"bytes\": %g, \"float32\": %g, \"int8\": %g}\n", share * threads / reading,
              operations / sizeof(float) / least_seconds(threads, 20, [](int) { multiply<Floats>(); }),
              operations / least_seconds(threads, 20, [](int) { multiply<Ints>(); }));
}
