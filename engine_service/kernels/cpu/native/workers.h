// The threads that share each operator.
//
// Not OpenMP: its barriers wait for every thread, so a step stalls whenever the gRPC thread or the
// preprocessor borrows a core. Here the threads that are running take over the tasks of one that is not.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

#include "simd.h"

// Memory that a coming job will read: `stripes` runs, each of which the threads divide evenly.
struct Upcoming {
  const char* start;
  int64_t stripes, stripe_bytes, tasks, task_bytes;
};

class Workers {
 public:
  explicit Workers(int count) : count_(count), shares_(new Share[count]) {
    for (int self = 1; self < count; self++) threads_.emplace_back([this, self] { serve(self); });
  }

  ~Workers() {
    stopping_ = true;
    announce();
    for (auto& thread : threads_) thread.join();
  }

  int count() const { return count_; }

  // A thread with nothing to do fetches the start of its share of this, so that memory is never idle.
  void expect(const Upcoming& upcoming) {
    for (int i = 0; i < count_; i++) {
      shares_[i].wanted.store(upcoming.start + upcoming.tasks * i / count_ * upcoming.task_bytes, RELAXED);
      shares_[i].stripes.store(upcoming.stripes, RELAXED);
      shares_[i].stripe_bytes.store(upcoming.stripe_bytes, RELAXED);
    }
  }

  // Calls body(task) for each task below `tasks`. A thread's tasks are adjacent, so its reads are one stream.
  template <class Body>
  void run(int tasks, const Body& body) {
    if (tasks <= 1 || count_ == 1) {
      for (int task = 0; task < tasks; task++) body(task);
      return;
    }
    body_ = &body;
    call_ = [](const void* body, int task) { (*static_cast<const Body*>(body))(task); };
    unfinished_.store(tasks, std::memory_order_relaxed);
    for (int i = 0; i < count_; i++) {
      shares_[i].end = int64_t(tasks) * (i + 1) / count_;
      shares_[i].unclaimed.store(shares_[i].end - int64_t(tasks) * i / count_, std::memory_order_release);
    }
    announce();
    work(0);
    for (int spins = 0; unfinished_.load(std::memory_order_acquire) > 0;) relax(0, spins);
  }

 private:
  struct alignas(128) Share {
    std::atomic<int> unclaimed{0};
    int end = 0;
    std::atomic<const char*> wanted{nullptr};
    std::atomic<int64_t> stripes{0}, stripe_bytes{0};
    // The owner's progress through `wanted`.
    alignas(128) const char* fetching = nullptr;
    int64_t fetched = 0;
  };

  // Long enough to bridge the Python between two steps.
  static constexpr std::chrono::microseconds SPIN_TIME{1500};
  static constexpr int SPINS_BEFORE_YIELDING = 256;

  static constexpr int64_t MOST_FETCHED = 512 * 1024;
  static constexpr auto RELAXED = std::memory_order_relaxed;

  // A stale or mixed-up address does no harm, as it is only prefetched.
  bool fetch_ahead(Share& share) {
    const char* wanted = share.wanted.load(RELAXED);
    if (wanted != share.fetching) share.fetching = wanted, share.fetched = 0;
    int64_t stripes = share.stripes.load(RELAXED), stripe_bytes = share.stripe_bytes.load(RELAXED);
    if (!wanted || share.fetched * stripes >= MOST_FETCHED) return false;
    for (int i = 0; i < stripes; i++) __builtin_prefetch(wanted + i * stripe_bytes + share.fetched, 0, 2);
    share.fetched += 64;
    return true;
  }

  void relax(int self, int& spins) {
    if (fetch_ahead(shares_[self])) return;
    spins++;
    if (spins >= SPINS_BEFORE_YIELDING) return std::this_thread::yield();
#if defined(__AVX2__)
    _mm_pause();
#else
    asm volatile("yield");
#endif
  }

  void announce() {
    round_++;
    if (sleepers_ > 0) {
      std::lock_guard lock(mutex_);
      wake_.notify_all();
    }
  }

  // The job's fields are read only while holding one of its tasks, when `run` cannot have returned.
  void work(int self) {
    int finished = 0;
    for (int i = 0; i < count_; i++) {
      Share& share = shares_[(self + i) % count_];
      while (share.unclaimed.load(std::memory_order_relaxed) > 0) {
        int left = share.unclaimed.fetch_sub(1, std::memory_order_acquire);
        if (left <= 0) break;
        call_(body_, share.end - left);
        finished++;
      }
    }
    if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
  }

  void serve(int self) {
    for (uint64_t seen = 0; !stopping_;) {
      await_round(self, seen);
      seen = round_;
      work(self);
    }
  }

  void await_round(int self, uint64_t seen) {
    auto give_up = std::chrono::steady_clock::now() + SPIN_TIME;
    for (int spins = 0; round_ == seen;) {
      relax(self, spins);
      if (spins >= SPINS_BEFORE_YIELDING && std::chrono::steady_clock::now() > give_up) {
        std::unique_lock lock(mutex_);
        sleepers_++;
        wake_.wait(lock, [&] { return round_ != seen; });
        sleepers_--;
      }
    }
  }

  const int count_;
  std::unique_ptr<Share[]> shares_;
  std::vector<std::thread> threads_;
  const void* body_ = nullptr;
  void (*call_)(const void*, int) = nullptr;
  alignas(128) std::atomic<uint64_t> round_{0};
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

// Aligned working memory that only grows.
class Scratch {
 public:
  ~Scratch() { std::free(data_); }

  template <class T>
  T* reserve(size_t count) {
    size_t bytes = ceil_div(count * sizeof(T), 4096) * 4096;
    if (bytes > bytes_) {
      std::free(data_);
      data_ = std::aligned_alloc(4096, bytes_ = bytes);
      if (!data_) throw std::bad_alloc();
    }
    return static_cast<T*>(data_);
  }

 private:
  void* data_ = nullptr;
  size_t bytes_ = 0;
};
