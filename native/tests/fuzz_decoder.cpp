// A libFuzzer target over the decoder's entry points. A call may throw std::invalid_argument or
// std::bad_alloc, and the decoder must stay usable afterwards; anything else ends the run.
#include <fuzzer/FuzzedDataProvider.h>

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <stdexcept>

#include "../dispatch.h"
#include "random_model.h"

namespace edgespec {
namespace {

template <class Call> void attempt(const Call& call) {
  try {
    call();
  } catch (const std::invalid_argument&) {
  } catch (const std::bad_alloc&) {
  }
}

// Values are mostly plausible, so that runs get past the checks and into the kernels.
class Input {
 public:
  Input(const uint8_t* data, size_t size) : data_(data, size) {}

  bool spent() { return data_.remaining_bytes() == 0; }
  int between(int low, int high) { return data_.ConsumeIntegralInRange(low, high); }
  bool rarely() { return between(0, 63) == 61; }
  int usually(int value) { return rarely() ? int(data_.ConsumeIntegral<uint32_t>()) : value; }
  int bits() { return usually(4 << between(0, 2)); }

  float real(float usual) {
    using Limits = std::numeric_limits<float>;
    if (between(0, 7) < 7) return usual;
    return data_.PickValueInArray({Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity(),
                                   Limits::max(), Limits::denorm_min(), -1.0f, 0.0f, 1024.0f});
  }

  // Exactly as long as it says, so that the sanitizer sees any overrun.
  std::vector<float> reals(int size) {
    std::vector<float> values(size, real(1));
    for (int i = size ? between(0, 4) : 0; i > 0; --i) values[between(0, size - 1)] = real(40);
    return values;
  }

 private:
  FuzzedDataProvider data_;
};

Shape fuzzed_shape(Input& input) {
  Shape shape;
  shape.hidden = input.usually(32 * input.between(1, 2));
  shape.ffn = input.usually(32 * input.between(1, 2));
  const int size = input.between(1, kMaxHeadDim), heads = 32 / std::min(size & -size, 32);
  shape.head_dim = input.usually(size);
  shape.heads = input.usually(heads);
  shape.kv_heads = input.usually(input.between(0, 1) ? heads : 1);
  shape.vocabulary = input.usually(input.between(1, 70));
  shape.context = input.usually(300 - input.between(0, 255));
  shape.norm_epsilon = input.real(1e-5f);
  shape.attention_scale = input.real(0.125f);
  shape.embedding_scale = input.real(1);
  shape.attention_softcap = input.real(0);
  shape.logit_softcap = input.real(0);
  shape.adapter_rank = input.usually(32 * input.between(0, 1));
  shape.gelu = input.between(0, 1);
  shape.rotaries = {{input.reals(input.between(0, size / 2 + 1)), input.real(1)}};
  for (int i = input.rarely() ? 0 : input.between(1, 2); i > 0; --i)
    shape.layers.push_back({input.usually(input.between(0, 150)),
                            input.usually(input.between(-1, 0)), input.bits(), input.bits()});
  for (LayerShape& layer : shape.layers)
    if (layer.rotary >= 0 && input.between(0, 1))
      layer.key_bias = input.reals(std::clamp(shape.kv_heads, 0, 8) * std::clamp(shape.head_dim, 0, 256));
  return shape;
}

class Calls {
 public:
  Calls(Input& input, const Kernels& kernels, const Shape& shape)
      : input_(input),
        kernels_(kernels),
        shape_(shape),
        decoder_(std::make_shared<Pool>(input.rarely() ? input.between(0, 3) : 1), kernels, shape) {
    if (input.between(0, 1)) fill(decoder_, shape, {}, Random(1));
  }

  void make_one() {
    switch (input_.between(0, 9)) {
      case 0: return set_rows();
      case 1: return set_vector();
      case 2: return trim_head();
      case 3: return truncate();
      case 4: return top(input_.reals(input_.between(1, 200)));
      case 5:
      case 6: return commit();
      default: return forward();
    }
  }

 private:
  TensorSize pick(const std::vector<TensorSize>& sizes) {
    TensorSize size = sizes[input_.between(0, int(sizes.size()) - 1)];
    if (input_.rarely()) size.name += "?";
    if (input_.rarely()) size.columns = input_.between(0, 100);
    return size;
  }

  void set_rows() {
    TensorSize size = pick(matrix_sizes(shape_, false));
    size.rows = input_.between(0, std::min(size.rows + 1, 70));
    const auto bits = shape_.matrix_bits.find(size.name);
    Random random(input_.between(0, 255));
    StoredRows rows =
        random_rows(random, size, bits == shape_.matrix_bits.end() ? 4 : bits->second, true);
    // An exponent of all ones makes float16 infinities and NaN.
    if (input_.between(0, 1)) {
      for (uint16_t& scale : rows.scales) scale = (scale & 0x8001) | 0x7c00;
      if (rows.scales.empty())
        for (uint8_t& byte : rows.values) byte |= 0x7c;
    }
    if (input_.rarely()) rows.scales.push_back(0);
    rows.load(decoder_, size.name, input_.usually(kPanel * input_.between(-3, 3)));
  }

  void set_vector() {
    const TensorSize size = pick(vector_sizes(shape_, true, true));
    const std::vector<float> values = input_.reals(size.columns);
    decoder_.weights().set_vector(size.name, values.data(), values.size());
  }

  std::vector<int> tokens(int count) {
    std::vector<int> ids(count);
    for (int i = 0; i < count; ++i) ids[i] = i % shape_.vocabulary;
    if (count) ids[input_.between(0, count - 1)] = input_.usually(shape_.vocabulary - 1);
    return ids;
  }

  void trim_head() {
    const int keep = input_.usually(input_.between(-2, 40));
    decoder_.weights().trim_head(keep, tokens(input_.between(0, 40)));
  }

  std::vector<uint8_t> fuzzed_steps(int rows) {
    const int kinds = input_.usually(input_.between(kSkip, kCarry)) & 7;
    Random random(input_.between(0, 255));
    std::vector<uint8_t> steps(rows * decoder_.sublayers());
    for (uint8_t& step : steps) step = uint8_t(kinds == kSkip ? kSkip * random.below(2) : random.below(kinds + 1));
    return steps;
  }

  void forward() {
    const int rows = input_.between(0, Decoder::kMaxRows + 1), first = int(parents_.size());
    std::vector<int> parents(rows + input_.rarely());
    const bool branching = input_.between(0, 1);
    for (int i = 0; i < int(parents.size()); ++i)
      parents[i] = branching ? input_.usually(input_.between(-1, first + i - 1)) : first + i - 1;
    const int outputs = input_.usually(input_.between(0, rows));
    std::vector<float> logits(size_t(std::clamp(outputs, 0, rows)) * decoder_.weights().head().rows);
    const std::vector<uint8_t> steps = input_.between(0, 1) ? fuzzed_steps(rows) : std::vector<uint8_t>();
    std::vector<float> stream = input_.reals(input_.between(0, 3) ? 0 : rows * shape_.hidden);
    decoder_.forward(tokens(rows), parents, outputs, logits.data(),
                     {steps.empty() ? nullptr : steps.data(), stream.empty() ? nullptr : stream.data()});
    parents_.insert(parents_.end(), parents.begin(), parents.end());
    if (!logits.empty()) top(logits);
  }

  void commit() {
    std::vector<int> path;
    const int last = int(parents_.size()) - 1;
    for (int node = last - input_.between(0, last + 1); node >= 0; node = parents_[node])
      path.insert(path.begin(), node);
    if (input_.rarely()) path.push_back(input_.usually(0));
    decoder_.commit(path);
    parents_.clear();
  }

  void truncate() {
    const int length = input_.usually(input_.between(-1, 300));
    if (decoder_.truncate(length) > length) std::abort();
    parents_.clear();
    decoder_.kv_bytes();
  }

  // The binding checks k, so it is always in range here.
  void top(const std::vector<float>& logits) {
    const int size = int(logits.size()), k = input_.between(1, std::min(size, kMaxTop));
    std::vector<int32_t> ids(k);
    std::vector<float> logprobs(k);
    kernels_.top(logits.data(), size, k, ids.data(), logprobs.data());
    for (int32_t id : ids)
      if (id < 0 || id >= size || std::count(ids.begin(), ids.end(), id) > 1) std::abort();
  }

  Input& input_;
  const Kernels& kernels_;
  const Shape& shape_;
  Decoder decoder_;
  std::vector<int> parents_;  // of each pending node
};

void run(Input& input) {
  constexpr int kMaxCalls = 24, kMaxWidth = 1024;
  static const std::vector<const Kernels*> sets = supported_kernels();
  const Kernels& kernels = *sets[input.between(0, int(sets.size()) - 1)];
  Shape shape = fuzzed_shape(input);
  shape.check();
  // A huge shape that is valid would only run the fuzzer out of time.
  if (std::max({shape.hidden, shape.ffn, shape.vocabulary, shape.heads * shape.head_dim,
                shape.adapter_rank}) > kMaxWidth)
    return;
  for (const TensorSize& size : matrix_sizes(shape, input.between(0, 1)))
    if (!input.rarely()) shape.matrix_bits[size.name] = input.bits();
  for (size_t sublayer = 0; shape.adapter_rank && sublayer < 2 * shape.layers.size(); ++sublayer)
    for (const char* part : {".in", ".out"})
      if (!input.rarely()) shape.matrix_bits["adapters." + std::to_string(sublayer) + part] = input.bits();
  Calls calls(input, kernels, shape);
  for (int i = 0; i < kMaxCalls && !input.spent(); ++i) attempt([&] { calls.make_one(); });
}

}  // namespace
}  // namespace edgespec

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  edgespec::Input input(data, size);
  edgespec::attempt([&] { edgespec::run(input); });
  return 0;
}
