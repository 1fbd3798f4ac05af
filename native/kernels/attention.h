// Tree attention over the packed cache. Include elementwise.h first.
//
// A query's result is the same wherever its path is stored: each score stands alone, the softmax
// runs in order of position, and slots off the path enter the value sum with a weight of zero.
#pragma once

namespace edgespec {
namespace {

constexpr int kSpan = 4;  // registers of a strip that are summed together

template <int Bits> EDGESPEC_INLINE Lanes load_strip(const uint8_t* strip, int i) {
  if constexpr (Bits == 32) return load(reinterpret_cast<const float*>(strip) + i);
  else if constexpr (Bits == 16) return load_half(strip + 2 * i);
  else if constexpr (Bits == 8) return load_int8(strip + i);
  else return load_level(strip + i % 32, i >= 32);
}

// sums[q][0..64) += factors[q][s] * strips[s][0..64), for each strip s in turn.
struct StripSum {
  const uint8_t* strips;
  int count;
  const uint8_t* upcoming;  // the strips to prefetch meanwhile
  const float* factors;
  size_t factor_stride;
  float* sums;
  size_t sum_stride;
};

template <int Bits, int Queries> void sum_strips(const StripSum& job) {
  EDGESPEC_UNROLL
  for (int start = 0; start < kStrip; start += kSpan * kLanes) {
    Lanes sums[Queries][kSpan];
    EDGESPEC_UNROLL
    for (int q = 0; q < Queries; ++q) {
      EDGESPEC_UNROLL
      for (int i = 0; i < kSpan; ++i)
        sums[q][i] = load(job.sums + q * job.sum_stride + start + i * kLanes);
    }
    for (int s = 0; s < job.count; ++s) {
      const size_t offset = s * strip_bytes(Bits);
      if (start == 0) {
        __builtin_prefetch(job.upcoming + offset, 0, 2);
        if (Bits == 16) __builtin_prefetch(job.upcoming + offset + kLine, 0, 2);
      }
      EDGESPEC_UNROLL
      for (int i = 0; i < kSpan; ++i) {
        const Lanes x = load_strip<Bits>(job.strips + offset, start + i * kLanes);
        EDGESPEC_UNROLL
        for (int q = 0; q < Queries; ++q)
          sums[q][i] = fused(splat(job.factors[q * job.factor_stride + s]), x, sums[q][i]);
      }
    }
    EDGESPEC_UNROLL
    for (int q = 0; q < Queries; ++q) {
      EDGESPEC_UNROLL
      for (int i = 0; i < kSpan; ++i)
        store(job.sums + q * job.sum_stride + start + i * kLanes, sums[q][i]);
    }
  }
}

template <int Queries = kQueryTile> void sum_strips_for(StripSum job, int bits, int queries) {
  for (; queries >= Queries; queries -= Queries) {
    if (bits == 16) sum_strips<16, Queries>(job);
    else if (bits == 8) sum_strips<8, Queries>(job);
    else sum_strips<4, Queries>(job);
    job.factors += Queries * job.factor_stride;
    job.sums += Queries * job.sum_stride;
  }
  if constexpr (Queries > 1)
    if (queries > 0) sum_strips_for<Queries - 1>(job, bits, queries);
}

struct Page {
  const uint8_t* scales;
  const uint8_t* strips;
  int bits;
};

// One head's pages, as a run of queries with the same precise window sees them.
struct Sweep {
  const Attention& job;
  int precise_page, first_page, end_page;

  Page page(bool values, int index, int head) const {
    const bool precise = index < job.sink_pages || index >= precise_page;
    const PageTable& table = values ? (precise ? job.precise_values : job.values)
                                    : (precise ? job.precise_keys : job.keys);
    const uint8_t* start = table.pages[index] + head * table.head_bytes;
    return {start, start + page_scale_bytes(table.bits), table.bits};
  }

  // Keys are read first, then values, and most likely the next head's keys after them.
  const uint8_t* upcoming(bool values, int index) const {
    const int pages = end_page - first_page;
    const int step = (values ? pages : 0) + index - first_page + least(2, pages);
    return page(step / pages == 1, first_page + step % pages, job.head + step / pages / 2).scales;
  }
};

EDGESPEC_INLINE void apply_scales(const Page& page, float* x, size_t stride, int queries) {
  if (page.bits == 16) return;
  for (int i = 0; i < kPage; i += kLanes) {
    const Lanes scale = load_half(page.scales + 2 * i) * splat(kLevelUnit);
    for (int q = 0; q < queries; ++q) store(x + q * stride + i, load(x + q * stride + i) * scale);
  }
}

void add_key_bias(const KeyBias& bias, const float* factors, int page, float* scores, size_t stride,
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
    for (int q = 0; q < queries; ++q)
      sum_strips<32, 1>({strips, terms, strips, factors + q * bias.terms + first, 0,
                         scores + q * stride, 0});
  }
}

// Turns one query's scores by slot into weights by slot, and returns their sum.
float weigh(const Sweep& sweep, const Query& query, float* scores) {
  const int committed = sweep.job.committed, end = committed + query.depth;
  for (int i = 0; i < query.depth; ++i) scores[committed + i] = scores[committed + query.path[i]];
  const int from = query.first / kGroup * kGroup, to = divide_up(end, kGroup) * kGroup;
  if (sweep.job.softcap > 0) softcap(scores + from, to - from, sweep.job.softcap);
  for (int i = from; i < query.first; ++i) scores[i] = -kInfinity;
  for (int i = end; i < to; ++i) scores[i] = -kInfinity;

  Lanes largest = splat(-kInfinity);
  for (int i = from; i < to; i += kLanes) largest = maximum(load(scores + i), largest);
  largest = splat(lane_max(largest));
  GroupSum sum;
  for (int i = from; i < to; i += kGroup) {
    EDGESPEC_UNROLL
    for (int part = 0; part < kGroupRegisters; ++part) {
      const Lanes weight = exponential(load(scores + i + part * kLanes) - largest);
      store(scores + i + part * kLanes, weight);
      sum.parts[part] = sum.parts[part] + weight;
    }
  }

  for (int i = least(sweep.first_page * kPage, committed); i < from; ++i) scores[i] = 0;
  for (int i = to; i < sweep.end_page * kPage; ++i) scores[i] = 0;
  for (int i = query.depth - 1; i >= 0 && query.path[i] != i; --i) {
    scores[committed + query.path[i]] = scores[committed + i];
    scores[committed + i] = 0;
  }
  return sum.total();
}

void attend_run(const Attention& job, const Query* queries, int count) {
  alignas(64) float vectors[kMaxQueries * kMaxHeadDim], sums[kMaxQueries * kMaxHeadDim];
  const size_t width = divide_up(job.head_dim, kStrip) * kStrip;  // of a query's row in both
  float totals[kMaxQueries];
  int first = queries[0].first, slots = 0;
  for (int q = 0; q < count; ++q) {
    first = least(first, queries[q].first);
    slots = greatest(slots, job.committed + queries[q].path[queries[q].depth - 1] + 1);
    std::memcpy(vectors + q * width, queries[q].vector, sizeof(float) * job.head_dim);
    std::memset(sums + q * width, 0, sizeof(float) * width);
  }
  const Sweep sweep{job, queries[0].precise_page, first / kPage, divide_up(slots, kPage)};

  for (int index = sweep.first_page; index < sweep.end_page; ++index) {
    const Page keys = sweep.page(false, index, job.head);
    float* scores = job.scores + index * kPage;
    for (int q = 0; q < count; ++q)
      for (int i = 0; i < kPage; i += kLanes) store(scores + q * job.stride + i, splat(0));
    sum_strips_for({keys.strips, job.head_dim, sweep.upcoming(false, index), vectors, width,
                    scores, job.stride}, keys.bits, count);
    apply_scales(keys, scores, job.stride, count);
    if (job.bias.terms)
      add_key_bias(job.bias, job.bias.factors + (queries - job.queries) * job.bias.terms, index,
                   scores, job.stride, count);
  }
  for (int q = 0; q < count; ++q) totals[q] = weigh(sweep, queries[q], job.scores + q * job.stride);
  for (int q = 0; job.attention && q < count; ++q)
    for (int slot = sweep.first_page * kPage; slot < slots; ++slot)
      job.attention[slot] += job.scores[q * job.stride + slot] * (1.0f / totals[q]);
  for (int index = sweep.first_page; index < sweep.end_page; ++index) {
    const Page values = sweep.page(true, index, job.head);
    float* weights = job.scores + index * kPage;
    apply_scales(values, weights, job.stride, count);
    for (int d = 0; d < job.head_dim; d += kStrip) {
      const size_t offset = d / kStrip * kPage * strip_bytes(values.bits);
      sum_strips_for({values.strips + offset, least(kPage, slots - index * kPage),
                      sweep.upcoming(true, index) + offset, weights, job.stride, sums + d,
                      width}, values.bits, count);
    }
  }
  for (int q = 0; q < count; ++q) {
    const float factor = 1.0f / totals[q];
    for (int d = 0; d < job.head_dim; ++d) queries[q].out[d] = sums[q * width + d] * factor;
  }
}

void attend(const Attention& job) {
  for (int start = 0, end = 0; start < job.count; start = end) {
    const int precise_page = job.queries[start].precise_page;
    while (end < job.count && job.queries[end].precise_page == precise_page) ++end;
    attend_run(job, job.queries + start, end - start);
  }
}

}  // namespace
}  // namespace edgespec
