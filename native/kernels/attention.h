// Tree attention over the packed cache. Include a lanes_*.h first.
//
// A query takes its settled pages one by one, with a running softmax, and then its recent ones at once.
// Its result is the same wherever its path is stored: settled pages lie in place, the recent ones'
// softmax runs in order of position, and slots off the path enter the value sum with a weight of zero.
//
// Settled pages of 4 or 8 bits are multiplied in integers, but for the first, which draws most attention.
#pragma once

#include "strips.h"

namespace edgespec {
namespace {

constexpr float kLargestQuery = 63, kLargestWeight = 127;

struct Page {
  const uint8_t* scales;
  Strips strips;
};

EDGESPEC_INLINE void apply_scales(const Page& page, Rows<float> x, int queries) {
  if (page.strips.bits == 16) return;
  for (int i = 0; i < kPage; i += kLanes) {
    const Lanes scale = load_half(page.scales + 2 * i) * splat(kLevelUnit);
    for (int q = 0; q < queries; ++q) store(x[q] + i, load(x[q] + i) * scale);
  }
}

void add_key_bias(const KeyBias& bias, Rows<const float> factors, int page, Rows<float> scores,
                  int queries) {
  constexpr int kTerms = 32;
  alignas(64) float angles[kTerms][kPage];
  const auto* strips = reinterpret_cast<const uint8_t*>(angles);
  for (int first = 0; first < bias.terms; first += kTerms) {
    const int terms = least(kTerms, bias.terms - first);
    for (int slot = 0; slot < kPage; ++slot) {
      const float* row = bias.angles + size_t(bias.positions[page * kPage + slot]) * bias.width;
      for (int term = 0; term < terms; ++term) angles[term][slot] = row[bias.columns[first + term]];
    }
    add_float_tiles<32>({strips, 0, terms, reinterpret_cast<uintptr_t>(strips)}, factors.from(0, first), scores, queries);
  }
}

// Some queries with the same recent pages, on their way through one head's cache.
class Sweep {
 public:
  Sweep(const Attention& job, int first, int count)
      : job_(job),
        queries_(job.queries + first),
        count_(count),
        width_(divide_up(job.head_dim, kStrip) * kStrip),
        vectors_(Rows<const float>{job.vectors, width_}.from(first)),
        bias_factors_(Rows<const float>{job.bias.factors, size_t(job.bias.terms)}.from(first)) {
    int earliest = queries_[0].first;
    for (int q = 0; q < count; ++q) {
      earliest = least(earliest, queries_[q].first);
      slots_ = greatest(slots_, job.committed + queries_[q].path[queries_[q].depth - 1] + 1);
      largest_[q] = -__FLT_MAX__;
      totals_[q] = {};
    }
    first_page_ = earliest / kPage, end_page_ = divide_up(slots_, kPage);
    recent_page_ = greatest(queries_[0].recent_page, first_page_);
    std::memset(sums_, 0, sizeof(float) * count * width_);
  }

  void run() {
    if (job_.keys.bits < 16 && job_.sink_pages < recent_page_) round_queries();
    for (int index = first_page_; index < recent_page_; ++index) take_settled(index);
    take_recent();
  }

 private:
  Rows<float> sums() { return {sums_, width_}; }
  bool is_precise(int index) const { return index < job_.sink_pages || index >= recent_page_; }

  const PageTable& table(bool values, int index) const {
    return is_precise(index) ? (values ? job_.precise_values : job_.precise_keys)
                             : (values ? job_.values : job_.keys);
  }

  // After the last page, most likely the next head's first is read.
  Page page(bool values, int index) const {
    const int next = index + 1 < end_page_ ? index + 1 : first_page_;
    const PageTable &own = table(values, index), &later = table(values, next);
    const uint8_t* start = own.pages[index] + job_.head * own.head_bytes;
    const uint8_t* upcoming = later.pages[next] + (job_.head + (next <= index)) * later.head_bytes;
    const auto ahead = reinterpret_cast<uintptr_t>(upcoming);
    for (size_t line = 0; line < page_scale_bytes(later.bits); line += kLine) fetch<2>(ahead + line);
    const int strips = values ? least(kPage, slots_ - index * kPage) : job_.head_dim;
    return {start, {start + page_scale_bytes(own.bits), own.bits, strips,
                    ahead + page_scale_bytes(later.bits)}};
  }

  void round_queries() {
    rounded_queries_.values = {query_bytes_, width_};
    for (int q = 0; q < count_; ++q) {
      const float largest = greatest(largest_magnitude(vectors_[q], int(width_)), 1e-20f);
      const Lanes factor = splat(kLargestQuery / largest);
      Lanes sum = splat(0);
      for (size_t i = 0; i < width_; i += kLanes) {
        const Lanes whole = to_int8_grid(load(vectors_[q] + i) * factor);
        store_int8(rounded_queries_.values[q] + i, whole);
        sum = sum + whole;
      }
      rounded_queries_.scales[q] = largest * (1 / kLargestQuery);
      rounded_queries_.starts[q] = -kByteZero * int(lane_sum(sum));
    }
  }

  void score(int index, Rows<float> scores) {
    const Page keys = page(false, index);
    if (keys.strips.bits < 16 && !is_precise(index)) {
      add_byte_products<true>(keys.strips, rounded_queries_, scores, count_);
    } else {
      for (int q = 0; q < count_; ++q)
        for (int i = 0; i < kPage; i += kLanes) store(scores[q] + i, splat(0));
      add_float_products(keys.strips, vectors_, scores, count_);
    }
    apply_scales(keys, scores, count_);
    if (job_.bias.terms) add_key_bias(job_.bias, bias_factors_, index, scores, count_);
  }

  // Turns scores into weights. Where one beats all before it, what has been summed shrinks to match.
  __attribute__((always_inline)) void weigh(int q, float* scores, int n) {
    Lanes top = load(scores);
    for (int i = kLanes; i < n; i += kLanes) top = maximum(load(scores + i), top);
    if (const float largest = lane_max(top); largest > largest_[q]) {
      const Lanes shrink = exponential(splat(largest_[q] - largest));
      for (float *sum = sums()[q], *end = sum + width_; sum < end; sum += kLanes)
        store(sum, load(sum) * shrink);
      for (Lanes& part : totals_[q].parts) part = part * shrink;
      largest_[q] = largest;
    }
    const Lanes largest = splat(largest_[q]);
    GroupSum total = totals_[q];
    for (int i = 0; i < n; i += kGroup) {
      EDGESPEC_UNROLL
      for (int part = 0; part < kGroupRegisters; ++part) {
        const Lanes weight = exponential(load(scores + i + part * kLanes) - largest);
        store(scores + i + part * kLanes, weight);
        total.parts[part] = total.parts[part] + weight;
      }
    }
    totals_[q] = total;
  }

  // Each query's weights share a scale over one page.
  void round_weights(Rows<float> weights, Rounded& out) const {
    for (int q = 0; q < count_; ++q) {
      Lanes top = splat(1e-30f);
      for (int i = 0; i < kPage; i += kLanes) top = maximum(load(weights[q] + i), top);
      out.scales[q] = lane_max(top) * (1 / kLargestWeight);
    }
    for (int q = 0; q < count_; ++q) {
      const Lanes factor = splat(1 / out.scales[q]);
      for (int i = 0; i < kPage; i += kLanes)
        store_int8(out.values[q] + i, rounded(load(weights[q] + i) * factor));
    }
  }

  void add_values(int index, Rows<float> weights) {
    Page values = page(true, index);
    Strips& strips = values.strips;
    apply_scales(values, weights, count_);
    const bool in_integers = strips.bits < 16 && !is_precise(index);
    alignas(64) int8_t bytes[kMaxQueries * kPage];
    Rounded rounded_weights;
    rounded_weights.values = {bytes, kPage};
    if (in_integers) round_weights(weights, rounded_weights);
    for (int d = 0; d < job_.head_dim; d += kStrip) {
      if (in_integers) add_byte_products<false>(strips, rounded_weights, sums().from(0, d), count_);
      else add_float_products(strips, {weights.first, weights.stride}, sums().from(0, d), count_);
      strips.first += kPage * strip_bytes(strips.bits);
      strips.upcoming += kPage * strip_bytes(strips.bits);
    }
  }

  void take_settled(int index) {
    const Rows<float> scores{job_.scores, kPage};
    score(index, scores);
    if (job_.softcap > 0) softcap(scores[0], count_ * kPage, job_.softcap);
    for (int q = 0; q < count_; ++q) {
      const int outside = least(queries_[q].first - index * kPage, kPage);
      for (int i = 0; i < outside; ++i) scores[q][i] = -kInfinity;
      weigh(q, scores[q], kPage);
    }
    add_values(index, scores);
  }

  // Scores and weights lie by slot, from the first recent page on. In between they lie by position.
  void weigh_recent(int q, float* scores) {
    const Query& query = queries_[q];
    const int origin = recent_page_ * kPage, committed = job_.committed - origin;
    const int first = greatest(query.first - origin, 0), end = committed + query.depth;
    const int first_recent = greatest(-committed, 0);  // on its path
    for (int i = first_recent; i < query.depth; ++i)
      scores[committed + i] = scores[committed + query.path[i]];
    const int from = first / kGroup * kGroup, to = divide_up(end, kGroup) * kGroup;
    if (job_.softcap > 0) softcap(scores + from, to - from, job_.softcap);
    for (int i = from; i < first; ++i) scores[i] = -kInfinity;
    for (int i = end; i < to; ++i) scores[i] = -kInfinity;
    weigh(q, scores + from, to - from);
    for (int i = 0; i < from; ++i) scores[i] = 0;
    for (int i = to; i < end_page_ * kPage - origin; ++i) scores[i] = 0;
    for (int i = query.depth - 1; i >= first_recent && query.path[i] != i; --i) {
      scores[committed + query.path[i]] = scores[committed + i];
      scores[committed + i] = 0;
    }
  }

  void take_recent() {
    // The extra line keeps the queries' rows out of each other's cache sets.
    const Rows<float> scores{job_.scores, (end_page_ - recent_page_) * kPage + kLine / sizeof(float)};
    const int origin = recent_page_ * kPage;
    for (int index = recent_page_; index < end_page_; ++index)
      score(index, scores.from(0, index * kPage - origin));
    float factors[kMaxQueries];
    for (int q = 0; q < count_; ++q) {
      weigh_recent(q, scores[q]);
      factors[q] = 1.0f / (totals_[q].total() + first_lane(exponential(splat(queries_[q].sink - largest_[q]))));
      for (int slot = origin; job_.attention && slot < slots_; ++slot)
        job_.attention[slot] += scores[q][slot - origin] * factors[q];
    }
    for (int index = recent_page_; index < end_page_; ++index)
      add_values(index, scores.from(0, index * kPage - origin));
    for (int q = 0; q < count_; ++q)
      for (int d = 0; d < job_.head_dim; ++d) queries_[q].out[d] = sums()[q][d] * factors[q];
  }

  const Attention& job_;
  const Query* const queries_;
  const int count_;
  const size_t width_;  // of a query's row in the vectors and the sums
  const Rows<const float> vectors_, bias_factors_;
  int slots_ = 0, first_page_, recent_page_, end_page_;
  Rounded rounded_queries_;
  float largest_[kMaxQueries];  // score so far
  GroupSum totals_[kMaxQueries];
  alignas(64) float sums_[kMaxQueryValues];
  alignas(64) int8_t query_bytes_[kMaxQueryValues];
};

void attend(const Attention& job) {
  for (int start = 0, end = 0; start < job.count; start = end) {
    const int recent_page = job.queries[start].recent_page;
    while (end < job.count && job.queries[end].recent_page == recent_page) ++end;
    Sweep(job, start, end - start).run();
  }
}

}  // namespace
}  // namespace edgespec
