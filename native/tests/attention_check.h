// Checks attention over a long cache against plain arithmetic in doubles, on the same keys and values
// before they were cached. The error may be what rounding to the cache's bits explains, and no more.
#pragma once

#include <cmath>

#include "../kernels/layout.h"
#include "random_model.h"

namespace edgespec {

class AttentionCheck {
 public:
  static constexpr int kSlots = 7 * kPage + 5, kSize = 76, kWidth = 2 * kStrip, kQueries = 29;

  // The keys grow along the queries' common direction, so that later pages outscore earlier ones.
  AttentionCheck() : keys_(kSlots * kSize), values_(keys_), vectors_(kQueries * kWidth) {
    Random random(4);
    const auto bell = [&] { return random.within_one() + random.within_one() + random.within_one(); };
    for (int i = 0; i < kSlots * kSize; ++i) {
      keys_[i] = bell() + (i % kSize < 8 ? 2.0f * float(i / kSize) / kSlots : 0);
      values_[i] = bell();
    }
    for (int i = 0; i < kQueries * kWidth; ++i)
      vectors_[i] = i % kWidth < kSize ? 0.15f * (bell() + (i % kWidth < 8)) : 0;
  }

  // Of the first `count` queries. Each looks back a different way.
  std::vector<float> attend(const Kernels& kernels, int bits, int count) const {
    constexpr int kPages = divide_up(kSlots, kPage);
    const int precise_bits = greatest(bits, 8);
    std::vector<uint8_t> memory(4 * kPages * kHeadBytes);
    uint8_t* pages[4][kPages];
    for (int i = 0; i < 4 * kPages; ++i) pages[i / kPages][i % kPages] = &memory[i * kHeadBytes];
    for (int slot = 0; slot < kSlots; ++slot)
      for (int store = 0; store < 4; ++store)
        (store % 2 ? kernels.store_value : kernels.store_key)(
            &(store % 2 ? values_ : keys_)[slot * kSize], kSize, store < 2 ? bits : precise_bits,
            pages[store][slot / kPage], slot % kPage);
    std::vector<float> out(count * kSize), scores(count * 3 * kPage);
    const int path = 0;
    Query queries[kQueries];
    for (int q = 0; q < count; ++q) queries[q] = {&out[q * kSize], first_of(q), kPages - 2, &path, 1};
    Attention job{};
    job.keys = {pages[0], bits, 0}, job.values = {pages[1], bits, 0};
    job.precise_keys = {pages[2], precise_bits, 0}, job.precise_values = {pages[3], precise_bits, 0};
    job.sink_pages = 1, job.head_dim = kSize, job.committed = kSlots - 1;
    job.queries = queries, job.vectors = vectors_.data(), job.count = count, job.scores = scores.data();
    kernels.attend(job);
    return out;
  }

  // Root mean square, relative to the right answer's.
  double error(const std::vector<float>& out) const {
    double wrong = 0, right = 0;
    for (int q = 0; q < kQueries; ++q) {
      double total = 0, sums[kSize] = {};
      for (int slot = first_of(q); slot < kSlots; ++slot) {
        double score = 0;
        for (int d = 0; d < kSize; ++d) score += vectors_[q * kWidth + d] * keys_[slot * kSize + d];
        total += std::exp(score);
        for (int d = 0; d < kSize; ++d) sums[d] += std::exp(score) * values_[slot * kSize + d];
      }
      for (int d = 0; d < kSize; ++d) {
        wrong += std::pow(out[q * kSize + d] - sums[d] / total, 2);
        right += std::pow(sums[d] / total, 2);
      }
    }
    return std::sqrt(wrong / right);
  }

 private:
  static constexpr size_t kHeadBytes = kWidth * strip_bytes(16);
  static int first_of(int query) { return query % 3 * 7 * query; }

  std::vector<float> keys_, values_, vectors_;
};

}  // namespace edgespec
