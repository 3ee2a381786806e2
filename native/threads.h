// Split a loop between threads that live for one call, so that a fork finds no pool to break.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <thread>
#include <vector>

namespace shardinit {

// Call `work(first, last)` on disjoint ranges that cover [0, count), on up to `threads` threads.
template <class Work>
void parallel_for(int64_t count, int64_t threads, const Work& work) {
  threads = std::min(threads, count);
  if (threads <= 1) return work(0, count);

  // Ranges shrink towards the end: long ones keep threads off each other's pages, and short ones
  // let them finish together when one is held up.
  const int64_t shortest = std::max<int64_t>(1, count / (64 * threads));
  std::atomic<int64_t> next{0};
  const auto drain = [&] {
    for (int64_t first = next; first < count;) {
      const int64_t last =
          std::min(count, first + std::max(shortest, (count - first) / (2 * threads)));
      if (next.compare_exchange_weak(first, last)) {
        work(first, last);
        first = next;
      }
    }
  };

  std::vector<std::thread> helpers;
  try {
    for (int64_t t = 1; t < threads && next < count; ++t) helpers.emplace_back(drain);
  } catch (const std::exception&) {
    // The system has no thread to spare. Those that started take all the work.
  }
  drain();
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace shardinit
