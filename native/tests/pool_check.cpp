// Works the thread pool and the page pool hard, for ThreadSanitizer to watch.
#include <chrono>
#include <cstdio>
#include <numeric>

#include "../cache/pages.h"
#include "../pool.h"

namespace edgespec {
namespace {

// Each job reads, with no lock, what other threads wrote in the one before.
bool jobs_see_each_other(Pool& pool, int jobs) {
  constexpr int kTasks = 37;
  std::vector<int> before(kTasks), after(kTasks), by_thread(pool.threads());
  for (int job = 1; job <= jobs; ++job) {
    const std::lock_guard<std::mutex> turn(pool.turn);
    pool.run(kTasks, [&](int task, int thread) {
      after[task] = before[(task + job) % kTasks] + 1;
      ++by_thread[thread];
      if (task == job % kTasks) std::this_thread::yield();  // so that others steal from its run
    });
    before.swap(after);
    if (job % 100 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(5));  // workers sleep
  }
  return before == std::vector<int>(kTasks, jobs) &&
         std::accumulate(by_thread.begin(), by_thread.end(), 0) == kTasks * jobs;
}

bool pages_return_from_any_thread(Pool& pool) {
  PagePool pages;
  std::vector<PageRef> held(64);
  for (int round = 0; round < 50; ++round) {
    for (PageRef& page : held) *pages.make_writable(page, 256) = 1;
    pool.run(int(held.size()), [&](int task, int) { held[task].reset(); });
  }
  return pages.bytes_in_use() == 0;
}

bool check(int threads) {
  for (int i = 0; i < 10; ++i) Pool{threads};  // stopped before its workers have settled
  Pool pool(threads);
  bool other = false;
  std::thread caller([&] { other = jobs_see_each_other(pool, 300); });
  const bool own = jobs_see_each_other(pool, 300);
  caller.join();
  return own && other && pages_return_from_any_thread(pool);
}

}  // namespace
}  // namespace edgespec

int main() {
  for (int threads : {1, 2, 5})
    if (!edgespec::check(threads)) return std::printf("failed with %d threads\n", threads), 1;
}
