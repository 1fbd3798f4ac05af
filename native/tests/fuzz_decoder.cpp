// A libFuzzer target over the decoder's entry points. A call may throw std::invalid_argument or
// std::bad_alloc, and the decoder must stay usable afterwards; anything else ends the run.
#include <fuzzer/FuzzedDataProvider.h>

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <optional>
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

LayerShape fuzzed_layer(Input& input, int size) {
  const int heads = 32 / std::min(size & -size, 32);
  AttentionShape a;
  a.head_dim = input.usually(size);
  a.heads = input.usually(heads);
  a.kv_heads = input.usually(input.between(0, 1) ? heads : 1);
  a.scale = input.real(0.125f), a.softcap = input.real(0);
  a.window = input.usually(input.between(0, 150));
  a.rope = input.usually(input.between(-1, 0));
  a.key_bits = input.bits(), a.value_bits = input.bits();
  if (a.rope >= 0 && input.between(0, 1))
    a.key_bias = input.reals(std::clamp(a.kv_heads, 0, 8) * std::clamp(a.head_dim, 0, kMaxHeadDim));
  a.gated = input.between(0, 1), a.keys_as_values = input.between(0, 1), a.normalizes_values = input.between(0, 1);
  a.query_growth = input.real(0), a.query_period = input.usually(40);
  const auto dense = [&](int least) {
    const Activation activation{Activation::Kind(input.between(0, 3)), input.real(7), input.real(1)};
    return DenseShape{input.usually(32 * input.between(least, 2)), activation};
  };
  LayerShape layer{a, dense(1)};
  if (input.between(0, 2) == 2)
    layer.ffn = ExpertsShape{input.usually(input.between(1, 40)), input.usually(input.between(1, 3)), dense(1),
                             dense(0), input.between(0, 1) == 1, input.between(0, 1) == 1, input.real(1)};
  const int kind = input.between(0, 3), taps = input.usually(input.between(1, 5));
  if (kind == 2) layer.mixer = ConvolutionShape{taps};
  if (kind == 3)
    layer.mixer = DeltaShape{input.usually(input.between(1, 2)), input.usually(4), input.usually(input.between(1, 40)),
                             input.usually(8 * input.between(1, 5)), taps};
  return layer;
}

bool is_huge(const LayerShape& layer) {
  constexpr int kMost = 1024;
  const AttentionShape* a = layer.attention();
  const auto* delta = std::get_if<DeltaShape>(&layer.mixer);
  const auto* experts = std::get_if<ExpertsShape>(&layer.ffn);
  if ((a && a->heads * a->head_dim > kMost) || (delta && delta->channels() > kMost)) return true;
  if (!experts) return std::get<DenseShape>(layer.ffn).intermediate > kMost;
  return experts->count * experts->each.intermediate + experts->shared.intermediate > 4 * kMost;
}

Shape fuzzed_shape(Input& input) {
  Shape shape;
  shape.hidden = input.usually(input.between(0, 3) ? 32 * input.between(1, 2) : 256);
  shape.vocabulary = input.usually(input.between(1, 70));
  shape.context = input.usually(300 - input.between(0, 255));
  shape.norm_epsilon = input.real(1e-5f);
  shape.embedding_scale = input.real(1);
  shape.logit_softcap = input.real(0);
  shape.salient_share = input.between(0, 7) == 7 ? input.real(0.5f) : 0;
  shape.adapter_rank = input.usually(32 * input.between(0, 1));
  const int size = input.between(1, kMaxHeadDim);
  shape.ropes = {{input.reals(input.between(0, size / 2 + 1)), input.real(1)}};
  for (int i = input.rarely() ? 0 : input.between(1, 2); i > 0; --i)
    shape.layers.push_back(fuzzed_layer(input, i == 1 ? size : input.between(size, kMaxHeadDim)));
  if (!shape.layers.empty() && shape.layers[0].attention() && input.between(0, 2) == 2)
    std::get<AttentionShape>(shape.layers.emplace_back(LayerShape(shape.layers[0])).mixer).kv_source = input.usually(0);
  shape.layer_embedding = input.usually(input.between(0, 3) == 3 ? 32 : 0);
  return shape;
}

// A sequence, and the parents of its pending nodes.
struct Tracked {
  Sequence sequence;
  std::vector<int> parents = {};
};

class Calls {
 public:
  Calls(Input& input, const Kernels& kernels, const Shape& shape)
      : input_(input),
        kernels_(kernels),
        shape_(shape),
        engine_(shape, kernels, input.rarely() ? input.between(0, 3) : 1) {
    for (auto& each : sequences_) each.emplace(Tracked{engine_.sequence()});
    if (input.between(0, 1)) fill(*engine_.model, *engine_.pool, {}, Random(1));
  }

  void make_one() {
    Tracked& one = any();
    switch (input_.between(0, 13)) {
      case 0: return set_rows();
      case 1: return set_vector();
      case 2: return engine_.model->trim_head(tokens(input_.between(0, 40)));
      case 3: return extend_head(one.sequence);
      case 4: return truncate(one);
      case 5: return top(input_.reals(input_.between(1, 200)));
      case 6: return void(sequences_[input_.between(0, 2)].emplace(Tracked{one.sequence.fork()}));
      case 7: return one.sequence.end_prompt(), one.parents.clear();
      case 8:
      case 9: return commit(one);
      default: return forward();
    }
  }

 private:
  Tracked& any() { return *sequences_[input_.between(0, 2)]; }

  TensorSize pick(const std::vector<TensorSize>& sizes) {
    TensorSize size = sizes[input_.between(0, int(sizes.size()) - 1)];
    if (input_.rarely()) size.name += "?";
    if (input_.rarely()) size.columns = input_.between(0, 100);
    return size;
  }

  void set_rows() {
    TensorSize size = pick(matrix_sizes(*engine_.model));
    size.rows = input_.between(0, std::min(size.rows + 1, 70));
    const auto format = shape_.formats.find(size.name);
    Random random(input_.between(0, 255));
    const std::string name = format == shape_.formats.end() ? "int4" : format->second;
    StoredRows rows = random_rows(random, size, format_named(name), true);
    for (int i = rows.values.empty() ? 0 : input_.between(0, 8); i > 0; --i)
      rows.values[input_.between(0, int(rows.values.size()) - 1)] = uint8_t(input_.between(0, 255));
    // An exponent of all ones makes float16 infinities and NaN.
    if (input_.between(0, 1)) {
      for (uint16_t& scale : rows.scales) scale = (scale & 0x8001) | 0x7c00;
      if (rows.scales.empty())
        for (uint8_t& byte : rows.values) byte |= 0x7c;
    }
    if (input_.rarely()) rows.scales.push_back(0);
    rows.load(*engine_.model, *engine_.pool, size.name, input_.usually(kPanel * input_.between(-3, 3)));
  }

  void set_vector() {
    const TensorSize size = pick(vector_sizes(*engine_.model, true, true));
    const std::vector<float> values = input_.reals(size.columns);
    engine_.model->weights.set_vector(size.name, values.data(), values.size());
  }

  std::vector<int> tokens(int count) {
    std::vector<int> ids(count);
    for (int i = 0; i < count; ++i) ids[i] = i % shape_.vocabulary;
    if (count) ids[input_.between(0, count - 1)] = input_.usually(shape_.vocabulary - 1);
    return ids;
  }

  void extend_head(Sequence& sequence) {
    const int keep = input_.usually(input_.between(-2, 40));
    sequence.extend_head(keep, tokens(input_.between(0, 40)));
  }

  std::vector<uint8_t> fuzzed_steps(int rows) {
    const int kinds = input_.usually(input_.between(kSkip, kCarry)) & 7;
    Random random(input_.between(0, 255));
    std::vector<uint8_t> steps(rows * engine_.model->sublayers.size());
    for (uint8_t& step : steps) step = uint8_t(kinds == kSkip ? kSkip * random.below(2) : random.below(kinds + 1));
    return steps;
  }

  struct Arrays {
    Tracked* owner;
    std::vector<float> logits, stream, tapped, inputs;
    std::vector<uint8_t> steps;
  };

  Segment fuzzed_segment(Arrays& arrays) {
    Tracked& one = *(arrays.owner = &any());
    const int rows = input_.between(0, 140), first = int(one.parents.size());
    std::vector<int> parents(rows + input_.rarely()), taps(input_.between(0, 1));
    const bool branching = input_.between(0, 1);
    for (int i = 0; i < int(parents.size()); ++i)
      parents[i] = branching ? input_.usually(input_.between(-1, first + i - 1)) : first + i - 1;
    for (int& layer : taps) layer = input_.between(-1, 2);
    const int outputs = input_.usually(input_.between(0, rows));
    arrays.logits.resize(size_t(std::clamp(outputs, 0, rows)) * one.sequence.head_rows());
    arrays.tapped.resize(taps.size() * rows * shape_.hidden);
    if (shape_.can_skip() ? input_.between(0, 1) : input_.rarely()) arrays.steps = fuzzed_steps(rows);
    arrays.stream = input_.reals(input_.between(0, 3) ? 0 : rows * shape_.hidden);
    arrays.inputs = input_.reals(rows * shape_.input_width());
    const int settled = first || branching ? input_.usually(0) : input_.between(0, rows);
    return {&one.sequence, tokens(rows), parents, outputs, arrays.logits.data(),
            arrays.steps.empty() ? nullptr : arrays.steps.data(),
            arrays.stream.empty() ? nullptr : arrays.stream.data(), taps, arrays.tapped.data(),
            arrays.inputs.empty() ? nullptr : arrays.inputs.data(), settled};
  }

  void forward() {
    std::vector<Arrays> arrays(input_.between(1, 2));
    std::vector<Segment> segments;
    for (Arrays& each : arrays) segments.push_back(fuzzed_segment(each));
    engine_.batch.forward(segments);
    for (size_t i = 0; i < arrays.size(); ++i) {
      std::vector<int>& parents = arrays[i].owner->parents;
      parents.insert(parents.end(), segments[i].parents.begin(), segments[i].parents.end());
      if (!arrays[i].logits.empty()) top(arrays[i].logits);
    }
  }

  void commit(Tracked& one) {
    std::vector<int> path;
    const int last = int(one.parents.size()) - 1;
    for (int node = last - input_.between(0, last + 1); node >= 0; node = one.parents[node])
      path.insert(path.begin(), node);
    if (input_.rarely()) path.push_back(input_.usually(0));
    one.sequence.commit(path);
    one.parents.clear();
  }

  void truncate(Tracked& one) {
    const int length = input_.usually(input_.between(-1, 300));
    if (one.sequence.truncate(length) > length) std::abort();
    one.parents.clear();
    if (one.sequence.kv_bytes() > engine_.pages->bytes_in_use()) std::abort();
    if (one.sequence.bytes_beyond(any().sequence) > engine_.pages->bytes_in_use()) std::abort();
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
  Engine engine_;
  std::optional<Tracked> sequences_[3];
};

void run(Input& input) {
  constexpr int kMaxCalls = 24, kMaxWidth = 1024;
  static const std::vector<const Kernels*> sets = supported_kernels();
  const Kernels& kernels = *sets[input.between(0, int(sets.size()) - 1)];
  Shape shape = fuzzed_shape(input);
  shape.check(nullptr);
  // A huge shape that is valid would only run the fuzzer out of time.
  if (std::max({shape.hidden, shape.vocabulary, shape.adapter_rank, shape.layer_embedding}) > kMaxWidth) return;
  if (std::any_of(shape.layers.begin(), shape.layers.end(), is_huge)) return;
  for (const std::string& name : matrix_names(shape, input.between(0, 1))) {
    const WeightFormat& format = weight_formats()[input.between(0, int(weight_formats().size()) - 1)];
    const bool reads_stream = name.find(".o") == std::string::npos && name.find("down") == std::string::npos;
    const bool fits = (reads_stream ? shape.hidden : kBlock) % format.unit_columns() == 0 || input.rarely();
    if (!input.rarely()) shape.formats[name] = input.rarely() ? "?" : fits ? format.name : "int4";
  }
  for (size_t sublayer = 0; shape.adapter_rank && sublayer < 2 * shape.layers.size(); ++sublayer)
    for (const char* part : {".in", ".out"})
      if (!input.rarely())
        shape.formats["adapters." + std::to_string(sublayer) + part] = format_of(input.bits());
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
