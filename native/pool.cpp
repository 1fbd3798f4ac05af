#include "pool.h"

#include <algorithm>
#include <chrono>
#include <stdexcept>

#ifdef __APPLE__
#include <pthread/qos.h>
#endif

namespace edgespec {
namespace {

constexpr int kMaxThreads = 256;
constexpr uint64_t kOpen = 1 << 16, kJob = kOpen << 1, kWorkers = kOpen - 1;
// Longer than Python takes between two passes.
constexpr std::chrono::milliseconds kSpinTime{2};
// A yield can hand another program a whole time slice, so it is for long waits only.
constexpr int kSpinsBeforeYield = 8192;
constexpr uintptr_t kLookahead = 128 << 10;  // well within any L2 cache

void relax(int spins) {
  if (spins % kSpinsBeforeYield == 0) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

}  // namespace

Pool::Pool(int threads) : threads_(threads) {
  if (threads < 1 || threads > kMaxThreads)
    throw std::invalid_argument("threads must be from 1 to 256");
  runs_ = std::make_unique<Run[]>(threads);
  lookaheads_ = std::make_unique<Lookahead[]>(threads);
  try {
    for (int thread = 1; thread < threads; ++thread)
      workers_.emplace_back(&Pool::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  {
    std::lock_guard<std::mutex> lock(sleep_mutex_);
    stopping_ = true;
    state_ += kJob;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void Pool::dispatch(int tasks, const void* closure, Call call) {
  for (int thread = 0; thread < threads_; ++thread) {
    runs_[thread].next.store(int(int64_t(tasks) * thread / threads_), std::memory_order_relaxed);
    runs_[thread].end = int(int64_t(tasks) * (thread + 1) / threads_);
  }
  closure_ = closure;
  call_ = call;
  state_ += kJob + kOpen;
  if (sleepers_ > 0) {
    std::lock_guard<std::mutex> lock(sleep_mutex_);
    wake_.notify_all();
  }
  take_tasks(0);
  uint64_t state = state_ -= kOpen;
  fetch_ahead(0, 16);
  for (int spins = 1; state & kWorkers; ++spins, state = state_)
    if (!fetch_ahead(0, 4)) relax(spins);
}

void Pool::take_tasks(int thread) {
  const Call call = call_;
  const void* closure = closure_;
  for (int i = 0; i < threads_; ++i) {
    Run& run = runs_[(thread + i) % threads_];
    while (run.next.load(std::memory_order_relaxed) < run.end) {
      const int task = run.next.fetch_add(1, std::memory_order_relaxed);
      if (task < run.end) call(closure, task, thread);
    }
  }
}

// Only hints, so the addresses may be stale.
bool Pool::fetch_ahead(int thread, int lines) {
  Lookahead& own = lookaheads_[thread];
  if (const uintptr_t start = expected_.load(std::memory_order_relaxed); start != own.start) {
    const uintptr_t share = expected_bytes_.load(std::memory_order_relaxed) / threads_;
    own = {start, start + share * thread, start + share * thread + std::min(share, kLookahead)};
  }
  if (own.next >= own.end) return false;
  for (int i = 0; i < lines; ++i, own.next += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(own.next), 0, 2);
  return true;
}

uint64_t Pool::await_job_after(uint64_t job, int thread) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  for (int spins = 1;; ++spins) {
    const uint64_t state = state_;
    if (state / kJob != job) return state;
    if (!fetch_ahead(thread, 4)) relax(spins);
    if (spins % kSpinsBeforeYield == 0 && std::chrono::steady_clock::now() > deadline) break;
  }
  std::unique_lock<std::mutex> lock(sleep_mutex_);
  ++sleepers_;
  wake_.wait(lock, [&] { return state_ / kJob != job; });
  --sleepers_;
  return state_;
}

void Pool::serve(int thread) {
#ifdef __APPLE__
  // macOS has no affinity. It gives the performance cores to work that a user is waiting for.
  pthread_set_qos_class_self_np(QOS_CLASS_USER_INITIATED, 0);
#endif
  for (uint64_t job = 0;;) {
    uint64_t state = await_job_after(job, thread);
    if (stopping_) return;
    while ((state & kOpen) && !state_.compare_exchange_weak(state, state + 1)) {
    }
    job = state / kJob;
    if (state & kOpen) {
      take_tasks(thread);
      --state_;
    }
  }
}

}  // namespace edgespec
