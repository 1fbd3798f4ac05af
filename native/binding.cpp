// The Python module edgespec._native. edgespec/_native.pyi describes it.
// A model and its sequences serve one caller at a time, which the scheduler sees to.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <cstring>

#include "dispatch.h"
#include "forward.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace edgespec;

namespace {

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;

// Lets other Python threads run, and keeps them off this pool meanwhile.
struct Turn {
  explicit Turn(Pool& pool) : pool(pool), lock(pool.turn) {}
  ~Turn() { pool.busy_seconds += std::chrono::duration<double>(Clock::now() - start).count(); }

  using Clock = std::chrono::steady_clock;
  Pool& pool;
  nb::gil_scoped_release release;
  std::lock_guard<std::mutex> lock;
  const Clock::time_point start = Clock::now();
};

const std::vector<const Kernels*>& kernel_sets() {
  static const auto sets = supported_kernels();  // asking the CPU is slow in a virtual machine
  return sets;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* set : kernel_sets())
    if (name == set->name) return *set;
  throw std::invalid_argument("this CPU or this build lacks those kernels");
}

std::pair<std::vector<std::vector<int32_t>>, std::vector<std::vector<float>>> top(
    Array<const float, 2> logits, int k) {
  const size_t rows = logits.shape(0), width = logits.shape(1);
  require(k >= 1 && k <= kMaxTop && size_t(k) <= width && width < (1 << 30), "k is out of range");
  std::vector ids(rows, std::vector<int32_t>(k));
  std::vector logprobs(rows, std::vector<float>(k));
  for (size_t row = 0; row < rows; ++row)
    kernel_sets().back()->top(logits.data() + row * width, int(width), k, ids[row].data(),
                              logprobs[row].data());
  return {std::move(ids), std::move(logprobs)};
}

std::vector<double> time_reads(Pool& pool, size_t mebibytes, int repeats) {
  require(mebibytes >= 1 && mebibytes <= 1 << 16, "the buffer's size is out of range");
  constexpr size_t kPiece = 1 << 20;
  const Turn turn(pool);
  const Mapping buffer(mebibytes * kPiece, true);
  pool.run(int(mebibytes), [&](int i, int) { std::memset(buffer.data() + i * kPiece, 1, kPiece); });
  std::vector<double> seconds;
  for (int repeat = 0; repeat < repeats; ++repeat) {
    const auto start = std::chrono::steady_clock::now();
    pool.run(int(mebibytes), [&](int i, int) {
      kernel_sets().back()->read(buffer.data() + i * kPiece, kPiece, repeat % 2 ? 4 : 1);
    });
    seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return seconds;
}

// Multiply-adds a second, on all threads.
std::vector<double> time_dots(Pool& pool, const std::string& name, int repeats) {
  constexpr int kRounds = 1 << 14, kTasks = 256;  // a thread's, which take about 20 ms
  const Kernels& kernels = kernels_named(name);
  const Turn turn(pool);
  std::vector<double> rates;
  for (int repeat = 0; repeat < repeats; ++repeat) {
    const auto start = Turn::Clock::now();
    pool.run(kTasks * pool.threads(), [&](int, int) { kernels.spin(kRounds); });
    const std::chrono::duration<double> taken = Turn::Clock::now() - start;
    rates.push_back(kernels.spin(1) * kRounds * kTasks * pool.threads() / taken.count());
  }
  return rates;
}

using Tokens = const std::vector<int>&;
using Name = const std::string&;

void bind_shape(nb::module_& module) {
  nb::class_<Rope>(module, "Rope").def(nb::init<std::vector<float>, float>());
  nb::class_<AttentionShape>(module, "AttentionShape")
      .def(nb::init<int, int, int, float, float, int, int, int, int, std::vector<float>, int, bool, bool, bool,
                    float, int>(),
           "heads"_a, "kv_heads"_a, "head_dim"_a, "scale"_a, "softcap"_a, "window"_a, "rope"_a, "key_bits"_a,
           "value_bits"_a, "key_bias"_a, "kv_source"_a, "gated"_a, "keys_as_values"_a, "normalizes_values"_a,
           "query_growth"_a, "query_period"_a);
  nb::class_<ConvolutionShape>(module, "ConvolutionShape").def(nb::init<int>());
  nb::class_<DeltaShape>(module, "DeltaShape").def(nb::init<int, int, int, int, int>());
  nb::class_<DenseShape>(module, "DenseShape")
      .def("__init__", [](DenseShape* self, int intermediate, bool gelu, float limit, float steepness) {
        const auto kind = limit > 0 ? Activation::kClamped : gelu ? Activation::kGelu : Activation::kSilu;
        new (self) DenseShape{intermediate, {kind, limit, steepness}};
      });
  nb::class_<ExpertsShape>(module, "ExpertsShape")
      .def(nb::init<int, int, DenseShape, DenseShape, bool, bool, float>());
  nb::class_<LayerShape>(module, "LayerShape")
      .def(nb::init<decltype(LayerShape::mixer), decltype(LayerShape::ffn)>());
  nb::class_<Shape>(module, "Shape")
      .def(nb::init<int, int, int, float, float, float, float, int, std::vector<LayerShape>,
                    std::vector<Rope>, std::map<std::string, std::string>, int, int, int, bool, bool>(),
           "hidden"_a, "vocabulary"_a, "context"_a, "norm_epsilon"_a, "embedding_scale"_a,
           "logit_softcap"_a, "salient_share"_a, "adapter_rank"_a, "layers"_a, "ropes"_a, "formats"_a,
           "layer_embedding"_a, "fused"_a, "unfused"_a, "wide_attention"_a, "borrows_cache"_a);
}

void dequantize_table(Name name, Array<const uint8_t, 1> values, Array<const uint16_t, 1> scales,
                      Array<float, 2> out) {
  const WeightFormat& format = format_named(name);
  const size_t rows = out.shape(0);
  require(out.shape(1) <= 1 << 30, "the rows are too wide");
  const int columns = int(out.shape(1));
  require(columns % format.unit_columns() == 0 && values.size() == rows * format.row_bytes(columns) &&
              scales.size() == rows * format.row_scales(columns),
          "the values and scales are not those rows");
  dequantize_rows(format, values.data(), scales.data(), rows, columns, out.data());
}

void bind_model(nb::module_& module) {
  using Bytes = nb::ndarray<nb::numpy, const uint8_t, nb::ndim<1>>;
  nb::class_<Model>(module, "Model")
      .def(nb::init<Shape>())
      .def("__init__", [](Model* self, const Shape& shape,
                          std::shared_ptr<Model> target) { new (self) Model(shape, {}, std::move(target)); })
      .def("__init__",
           [](Model* self, const Shape& shape, Array<const uint8_t, 1> packed) {
             new (self) Model(shape, {packed.data(), packed.size()});
           },
           nb::arg(), nb::arg().noconvert(), nb::keep_alive<1, 3>())
      .def_prop_ro("packed",
                   [](Model& self) {
                     return Bytes(self.weights.packed().data, {self.weights.packed().bytes});
                   })
      .def("set_vector",
           [](Model& self, Name name, Array<const float, 1> values) {
             self.weights.set_vector(name, values.data(), values.size());
           })
      .def("set_rows",
           [](Model& self, Pool& pool, Name name, int first_row, Array<const uint8_t, 1> values,
              Array<const uint16_t, 1> scales) {
             const Turn turn(pool);
             return self.weights.set_rows(pool, name, first_row, values.data(), values.size(),
                                          scales.data(), scales.size());
           })
      .def("embeddings",
           [](const Model& self, Tokens tokens, Array<float, 2> out) {
             self.check_tokens(tokens);
             require(self.embedding.format, "the model has no embedding");
             require(out.shape(0) == tokens.size() && out.shape(1) == size_t(self.shape.hidden),
                     "an array has the wrong shape");
             for (size_t i = 0; i < tokens.size(); ++i) self.embedding.read_row(tokens[i], &out(i, 0));
           },
           nb::arg(), nb::arg().noconvert())
      .def("trim_head", &Model::trim_head);
}

void bind_sequence(nb::module_& module) {
  nb::class_<PagePool>(module, "PagePool")
      .def(nb::init<>())
      .def_prop_ro("bytes_in_use", &PagePool::bytes_in_use);
  nb::class_<Sequence>(module, "Sequence")
      .def(nb::init<std::shared_ptr<Model>, std::shared_ptr<PagePool>, std::shared_ptr<Pool>>())
      .def_prop_ro("length", &Sequence::length)
      .def_prop_ro("kv_bytes", &Sequence::kv_bytes)
      .def_prop_ro("head_rows", &Sequence::head_rows)
      .def("bytes_beyond", &Sequence::bytes_beyond)
      .def("reachable", &Sequence::reachable)
      .def("fork", &Sequence::fork)
      .def("commit",
           [](Sequence& self, Tokens path) {
             const Turn turn(self.pool());
             self.commit(path);
           })
      .def("truncate", &Sequence::truncate)
      .def("save_pages",
           [](const Sequence& self, int start, int end) {
             const std::vector<uint8_t> pages = self.save_pages(start, end);
             return nb::bytes(pages.data(), pages.size());
           })
      .def("load_pages",
           [](Sequence& self, int start, int end, nb::bytes pages) {
             self.load_pages(start, end, static_cast<const uint8_t*>(pages.data()), pages.size());
           })
      .def("resume", &Sequence::resume)
      .def("end_prompt", &Sequence::end_prompt)
      .def("extend_head", &Sequence::extend_head);
}

// The fields of a Segment, in order, but for `outputs`.
using SegmentArrays =
    std::tuple<Sequence*, std::vector<int>, std::vector<int>, Array<float, 2>,
               std::optional<Array<const uint8_t, 2>>, std::optional<Array<float, 2>>,
               std::vector<int>, std::optional<Array<float, 3>>, std::optional<Array<const float, 2>>,
               int, std::optional<Sequence*>>;

Segment checked_segment(SegmentArrays& arrays) {
  auto& [sequence, tokens, parents, logits, steps, stream, taps, tapped, inputs, settled, lender] = arrays;
  require(sequence != nullptr, "a sequence is missing");
  const size_t rows = tokens.size(), hidden = sequence->model().shape.hidden;
  const auto data = [](auto& array, std::initializer_list<size_t> shape) {
    require(!array || std::equal(shape.begin(), shape.end(), array->shape_ptr()),
            "an array has the wrong shape");
    return array ? array->data() : nullptr;
  };
  require(logits.shape(0) <= rows && logits.shape(1) == size_t(sequence->head_rows()),
          "the logits have the wrong shape");
  require(taps.empty() || tapped, "taps need an array");
  return {sequence, tokens, parents, int(logits.shape(0)), logits.data(),
          data(steps, {rows, sequence->model().sublayers.size()}), data(stream, {rows, hidden}),
          taps, data(tapped, {taps.size(), rows, hidden}),
          data(inputs, {rows, size_t(sequence->model().shape.input_width())}), settled, lender.value_or(nullptr)};
}

void bind_batch(nb::module_& module) {
  nb::class_<Batch>(module, "Batch")
      .def("__init__",
           [](Batch* self, std::shared_ptr<Model> model, std::shared_ptr<Pool> pool, Name kernels) {
             new (self) Batch(std::move(model), std::move(pool), kernels_named(kernels));
           })
      .def("forward",
           [](Batch& self, std::vector<SegmentArrays> batch) {
             std::vector<Segment> segments;
             for (SegmentArrays& arrays : batch) segments.push_back(checked_segment(arrays));
             const Turn turn(self.pool());
             self.forward(segments);
           },
           nb::arg().noconvert())
      .def("adopt",
           [](Batch& self, SegmentArrays arrays, Array<const float, 1> entries) {
             const Segment segment = checked_segment(arrays);
             const Turn turn(self.pool());
             self.adopt(segment, entries.data(), entries.size());
           },
           nb::arg().noconvert(), nb::arg().noconvert())
      .def("fuse",
           [](Batch& self, Array<const float, 2> x, Array<float, 2> out, bool inverse) {
             const Matrix& matrix = self.fusing(inverse);
             require(x.shape(1) == size_t(matrix.columns) && out.shape(0) == x.shape(0) &&
                         out.shape(1) == size_t(matrix.rows),
                     "an array has the wrong shape");
             const Turn turn(self.pool());
             self.multiply(matrix, x.data(), x.shape(0), out.data());
           },
           nb::arg().noconvert(), nb::arg().noconvert(), nb::arg());
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // a model that is still open at exit is no fault
  module.attr("MAX_ROWS") = Batch::kMaxRows;
  module.def("kernel_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* set : kernel_sets()) names.emplace_back(set->name);
    return names;
  });
  module.def("top", &top);
  module.def("dequantize", &dequantize_table, nb::arg(), nb::arg(), nb::arg(), nb::arg().noconvert());
  module.def("time_reads", &time_reads);
  module.def("time_dots", &time_dots);
  nb::class_<Pool>(module, "Pool").def(nb::init<int>()).def_ro("busy_seconds", &Pool::busy_seconds);
  bind_shape(module);
  bind_model(module);
  bind_sequence(module);
  bind_batch(module);
}
