// The Python module edgespec._native. edgespec/_native.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <cstring>

#include "decoder.h"
#include "dispatch.h"

namespace nb = nanobind;
using namespace edgespec;

namespace {

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;

// Lets other Python threads run, and keeps them off this pool meanwhile.
struct Turn {
  explicit Turn(Pool& pool) : lock(pool.turn) {}
  nb::gil_scoped_release release;
  std::lock_guard<std::mutex> lock;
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
    pool.run(int(mebibytes),
             [&](int i, int) { kernel_sets().back()->read(buffer.data() + i * kPiece, kPiece); });
    seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return seconds;
}

void bind_shape(nb::module_& module) {
  nb::class_<Rotary>(module, "Rotary").def(nb::init<std::vector<float>, float>());
  nb::class_<LayerShape>(module, "LayerShape")
      .def(nb::init<int, int, int, int, std::vector<float>>());
  nb::class_<Shape>(module, "Shape")
      .def(nb::init<>())
      .def_rw("hidden", &Shape::hidden)
      .def_rw("ffn", &Shape::ffn)
      .def_rw("heads", &Shape::heads)
      .def_rw("kv_heads", &Shape::kv_heads)
      .def_rw("head_dim", &Shape::head_dim)
      .def_rw("vocabulary", &Shape::vocabulary)
      .def_rw("context", &Shape::context)
      .def_rw("norm_epsilon", &Shape::norm_epsilon)
      .def_rw("attention_scale", &Shape::attention_scale)
      .def_rw("embedding_scale", &Shape::embedding_scale)
      .def_rw("attention_softcap", &Shape::attention_softcap)
      .def_rw("logit_softcap", &Shape::logit_softcap)
      .def_rw("gelu", &Shape::gelu)
      .def_rw("salient_share", &Shape::salient_share)
      .def_rw("adapter_rank", &Shape::adapter_rank)
      .def_rw("layers", &Shape::layers)
      .def_rw("rotaries", &Shape::rotaries)
      .def_rw("matrix_bits", &Shape::matrix_bits);
}

void bind_decoder(nb::module_& module) {
  using Tokens = const std::vector<int>&;
  using Name = const std::string&;
  nb::class_<Decoder>(module, "Decoder")
      .def("__init__",
           [](Decoder* self, std::shared_ptr<Pool> pool, Name kernels, const Shape& shape) {
             new (self) Decoder(std::move(pool), kernels_named(kernels), shape);
           })
      .def_prop_ro("length", &Decoder::length)
      .def_prop_ro("kv_bytes", [](Decoder& self) { return Turn(self.pool()), self.kv_bytes(); })
      .def("set_vector",
           [](Decoder& self, Name name, Array<const float, 1> values) {
             const Turn turn(self.pool());
             self.weights().set_vector(name, values.data(), values.size());
           })
      .def("set_rows",
           [](Decoder& self, Name name, int first_row, Array<const uint8_t, 1> values,
              Array<const uint16_t, 1> scales) {
             const Turn turn(self.pool());
             self.weights().set_rows(self.pool(), name, first_row, values.data(), values.size(),
                                     scales.data(), scales.size());
           })
      .def("trim_head",
           [](Decoder& self, int keep, Tokens tokens) {
             const Turn turn(self.pool());
             self.weights().trim_head(keep, tokens);
           })
      .def("forward",
           [](Decoder& self, Tokens tokens, Tokens parents, Array<float, 2> logits,
              std::optional<Array<const uint8_t, 2>> steps,
              std::optional<Array<float, 2>> stream) {
             const Turn turn(self.pool());
             require(logits.shape(0) <= tokens.size() &&
                         logits.shape(1) == size_t(self.weights().head().rows),
                     "the logits have the wrong shape");
             const auto data = [&](auto& array, size_t columns) {
               require(!array || (array->shape(0) == tokens.size() && array->shape(1) == columns),
                       "the steps or the stream have the wrong shape");
               return array ? array->data() : nullptr;
             };
             self.forward(tokens, parents, int(logits.shape(0)), logits.data(),
                          {data(steps, self.sublayers()), data(stream, self.hidden())});
           },
           nb::arg(), nb::arg(), nb::arg().noconvert(), nb::arg().none() = nb::none(),
           nb::arg().noconvert().none() = nb::none())
      .def("commit", [](Decoder& self, Tokens path) { Turn(self.pool()), self.commit(path); })
      .def("end_prompt", [](Decoder& self) { Turn(self.pool()), self.end_prompt(); })
      .def("truncate",
           [](Decoder& self, int length) { return Turn(self.pool()), self.truncate(length); });
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // a model that is still open at exit is no fault
  module.attr("MAX_ROWS") = Decoder::kMaxRows;
  module.def("kernel_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* set : kernel_sets()) names.emplace_back(set->name);
    return names;
  });
  module.def("top", &top);
  module.def("time_reads", &time_reads);
  nb::class_<Pool>(module, "Pool").def(nb::init<int>());
  bind_shape(module);
  bind_decoder(module);
}
