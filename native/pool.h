// Threads that spin between the stages of a pass, and sleep when idle.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace edgespec {

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return threads_; }

  // Calls work(task, thread) once for every task. Each thread walks its own run of neighbouring
  // tasks, which keeps its reads one stream, and then helps with what the others have left.
  // One caller at a time; `work` must not throw.
  template <class Work> void run(int tasks, const Work& work) {
    if (tasks == 1 || threads_ == 1) {
      for (int task = 0; task < tasks; ++task) work(task, 0);
      return;
    }
    dispatch(tasks, &work, [](const void* closure, int task, int thread) {
      (*static_cast<const Work*>(closure))(task, thread);
    });
  }

  // The next large job will read these bytes, each thread its share. Idle threads fetch ahead.
  void expect(const uint8_t* start, size_t bytes) {
    expected_bytes_.store(bytes, std::memory_order_relaxed);
    expected_.store(reinterpret_cast<uintptr_t>(start), std::memory_order_relaxed);
  }

  // Held by whoever uses the pool, since a target and its draft share one.
  std::mutex turn;
  double busy_seconds = 0;  // for which it has been held

 private:
  using Call = void (*)(const void*, int, int);
  struct alignas(128) Run {
    std::atomic<int> next{0};
    int end = 0;
  };
  // How far a thread has come through its share of what is expected.
  struct alignas(128) Lookahead {
    uintptr_t start = 0, next = 0, end = 0;
  };

  void dispatch(int tasks, const void* closure, Call call);
  void take_tasks(int thread);
  void serve(int thread);
  bool fetch_ahead(int thread, int lines);
  uint64_t await_job_after(uint64_t job, int thread);
  void stop();

  const int threads_;
  std::unique_ptr<Run[]> runs_;
  std::unique_ptr<Lookahead[]> lookaheads_;
  std::vector<std::thread> workers_;
  std::mutex sleep_mutex_;
  std::condition_variable wake_;
  // The job's number, whether it is open, and how many workers are in it. A job waits only for
  // workers that joined it, so one that is asleep or descheduled holds nobody up.
  alignas(128) std::atomic<uint64_t> state_{0};
  const void* closure_ = nullptr;
  Call call_ = nullptr;
  std::atomic<uintptr_t> expected_{0}, expected_bytes_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
};

}  // namespace edgespec
