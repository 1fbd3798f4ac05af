// Checks that every kernel set, thread count and way of batching gives the very bits that the
// scalar set gives one token at a time. Prints the sets, and a hash to compare between machines.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <stdexcept>

#include "../dispatch.h"
#include "attention_check.h"
#include "check_models.h"
#include "product_check.h"

namespace edgespec {
namespace {

using Tokens = std::vector<int>;
using Logits = std::vector<float>;

void expect(bool condition, const std::string& fault) {
  if (!condition) throw std::runtime_error(fault);
}

bool same_bits(const float* a, const float* b, size_t n) {
  return std::memcmp(a, b, n * sizeof(float)) == 0;
}

// Stands in for a table of each layer's embeddings.
std::vector<float> inputs_of(const Shape& shape, const Tokens& tokens) {
  std::vector<float> inputs;
  for (int token : tokens)
    for (int i = 0; i < shape.input_width(); ++i) inputs.push_back(float((token + 3 * i) % 17 - 8) / 64);
  return inputs;
}

class Reference {
 public:
  explicit Reference(const CheckModel& model)
      : engine_(model.shape, *supported_kernels().front(), 1) {
    prefixes_.push_back(engine_.sequence());
    fill(*engine_.model, *engine_.pool, model.extras, Random(1));
  }

  const Logits& after(const Tokens& text) {
    Logits& logits = known_[text];
    if (!logits.empty()) return logits;
    logits.resize(prefixes_[0].head_rows());
    const auto fork = std::mismatch(text.begin(), text.end() - 1, fed_.begin(), fed_.end()).first;
    while (prefixes_.back().length() > fork - text.begin()) prefixes_.pop_back();
    for (auto token = fork; token < text.end(); ++token) {
      Sequence& next = prefixes_.emplace_back(prefixes_.back().fork());
      const std::vector<float> inputs = inputs_of(engine_.model->shape, {*token});
      Segment segment{&next, {*token}, {-1}, 1, logits.data()};
      segment.inputs = inputs.empty() ? nullptr : inputs.data();
      engine_.batch.forward({segment});
      next.commit({0});
    }
    fed_ = text;
    for (float logit : logits) expect(std::isfinite(logit), "a logit is not finite");
    expect(logits[0] != logits[1] || logits[0] != logits[2], "the logits are flat");
    return logits;
  }

  void add_to_hash(uint64_t& hash) const {
    for (const auto& [text, logits] : known_) {
      for (float logit : logits) {
        uint32_t bits;
        std::memcpy(&bits, &logit, sizeof bits);
        hash = (hash ^ bits) * 0x100000001b3;
      }
    }
  }

 private:
  Engine engine_;
  Tokens fed_;
  std::vector<Sequence> prefixes_;  // of that text, by length
  std::map<Tokens, Logits> known_;
};

void check_top(const Kernels& kernels, const Logits& logits, int k) {
  Tokens order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return logits[a] > logits[b]; });
  int32_t ids[kMaxTop];
  float logprobs[kMaxTop], expected[kMaxTop];
  supported_kernels().front()->top(logits.data(), int(logits.size()), k, ids, expected);
  kernels.top(logits.data(), int(logits.size()), k, ids, logprobs);
  expect(std::equal(ids, ids + k, order.begin()), "top picks other tokens than sorting does");
  expect(same_bits(logprobs, expected, k), "top's log-probabilities differ");
  double sum = 0;
  for (float logit : logits) sum += std::exp(double(logit) - logits[ids[0]]);
  // Each token that top skips as too faint is under e^-16 of the sum; the rest is rounding.
  const double tolerance = double(logits.size()) * std::exp(-16.0) + 1e-5;
  expect(std::fabs(logprobs[0] + std::log(sum)) < tolerance, "top's log-probability is wrong");
}

// A sequence, and the text that it should hold.
struct Conversation {
  Sequence sequence;
  Tokens text = {}, added_head = {};
  Tokens parents = {};
  std::vector<Tokens> texts = {};  // of each pending node
};

struct Nodes {
  Conversation* of;
  Tokens parents;
  int outputs;
  int settled = 0;
};

Tokens chain_of(int rows) {
  Tokens parents(rows);
  std::iota(parents.begin(), parents.end(), -1);
  return parents;
}

// One engine's way through a text, checked against the reference at every output.
class Trial {
 public:
  Trial(const CheckModel& model, const Kernels& kernels, int threads, Reference& reference)
      : engine_(model.shape, kernels, threads),
        kernels_(kernels),
        reference_(reference),
        vocabulary_(model.shape.vocabulary),
        main_{engine_.sequence()} {
    fill(*engine_.model, *engine_.pool, model.extras, Random(1));
  }

  // The trees straddle positions 128 and 192, where the precise window moves.
  void run(bool in_company) {
    for (int i = 0; i < 3; ++i) chain("one token", 1, 1);
    for (int rows = 2; rows <= 9; ++rows) chain("a chain", rows, rows);
    chain("a prompt", 64, 2);
    Conversation checkpoint = fork();
    chain("a prompt", 14, 0);
    tree();
    chain("a prompt", 189 - main_.sequence.length(), 1);
    tree();
    while (main_.sequence.length() < 198) chain("one token", 1, 1);
    chain("a chain", 4, 0);
    truncate(201);
    truncate(195);
    truncate(150);
    trimmed_head();
    tops();
    if (in_company) company(checkpoint);
  }

 private:
  void forward(const char* what, const std::vector<Nodes>& batch) {
    std::vector<Segment> segments;
    std::vector<Logits> logits, inputs;
    for (const auto& [of, parents, outputs, settled] : batch) {
      Tokens tokens;
      for (int parent : parents) {
        tokens.push_back(random_.below(vocabulary_));
        Tokens text = parent < 0 ? of->text : of->texts[parent];
        text.push_back(tokens.back());
        of->texts.push_back(std::move(text));
        of->parents.push_back(parent);
      }
      logits.emplace_back(outputs * of->sequence.head_rows());
      segments.push_back({&of->sequence, tokens, parents, outputs, logits.back().data()});
      const Logits& own = inputs.emplace_back(inputs_of(engine_.model->shape, tokens));
      segments.back().inputs = own.empty() ? nullptr : own.data(), segments.back().settled = settled;
    }
    engine_.batch.forward(segments);
    for (size_t i = 0; i < batch.size(); ++i) compare(what, batch[i], logits[i].data());
  }

  void compare(const char* what, const Nodes& nodes, const float* logits) {
    Tokens head = head_;
    head.insert(head.end(), nodes.of->added_head.begin(), nodes.of->added_head.end());
    for (int row = 0; row < nodes.outputs; ++row) {
      const Tokens& text = nodes.of->texts[nodes.of->texts.size() - nodes.outputs + row];
      const Logits& expected = reference_.after(text);
      for (int i = 0; i < nodes.of->sequence.head_rows(); ++i)
        if (!same_bits(logits++, &expected[head_.empty() ? i : head[i]], 1))
          throw std::runtime_error(std::string("logits differ for ") + what + " at length " +
                                   std::to_string(text.size()));
    }
  }

  // Up to the latest node.
  void commit(Conversation& c) {
    Tokens path;
    for (int node = int(c.texts.size()) - 1; node >= 0; node = c.parents[node])
      path.insert(path.begin(), node);
    c.sequence.commit(path);
    c.text = c.texts.back();
    c.texts.clear();
    c.parents.clear();
  }

  Conversation fork() { return {main_.sequence.fork(), main_.text, main_.added_head}; }

  void chain(const char* what, int rows, int outputs) {
    forward(what, {{&main_, chain_of(rows), outputs, rows / 2}});
    commit(main_);
  }

  void tree() {
    // Node 0 stays a leaf, so that every entry of the committed path has to move.
    forward("a tree", {{&main_, {-1, -1, 1}, 3}});
    for (int rows : {13, 1, 6}) {
      Tokens parents;
      for (int node = int(main_.texts.size()); int(parents.size()) < rows; ++node)
        parents.push_back(node - 1 - random_.below(std::min(node - 1, 5)));
      forward("a tree", {{&main_, parents, rows}});
    }
    commit(main_);
    chain("a token after a tree", 1, 1);
  }

  void truncate(int length) {
    const int reached = main_.sequence.truncate(length);
    expect(reached <= length && reached == main_.sequence.length(), "truncate reports a wrong length");
    main_.text.resize(reached);
    chain("a chain after truncate", 5, 5);
  }

  Tokens random_tokens(int count) {
    Tokens tokens(count);
    for (int& token : tokens) token = random_.below(vocabulary_);
    return tokens;
  }

  void extend_head(Conversation& c, int keep, int count) {
    const Tokens tokens = random_tokens(count);
    c.sequence.extend_head(keep, tokens);
    c.added_head.resize(keep);
    c.added_head.insert(c.added_head.end(), tokens.begin(), tokens.end());
  }

  void trimmed_head() {
    engine_.model->trim_head(head_ = random_tokens(37));
    chain("a trimmed head", 3, 3);
    extend_head(main_, 0, 37);
    chain("an extended head", 3, 3);
    engine_.model->trim_head(head_ = {});
    chain("a restored head", 1, 1);
  }

  // Forks write into pages that they shared, beside a prompt far deeper than the precise window.
  void company(Conversation& resumed) {
    Conversation fresh{engine_.sequence()}, twin = fork();
    engine_.model->trim_head(head_ = random_tokens(40));
    extend_head(twin, 20, 5);
    forward("a batch", {{&main_, {-1, -1, 1}, 3}, {&fresh, chain_of(260), 70}, {&twin, chain_of(2), 2},
                        {&resumed, chain_of(3), 1}});
    for (Conversation* each : {&main_, &fresh, &twin, &resumed}) commit(*each);
    forward("a second batch", {{&twin, {-1}, 1}, {&main_, {-1}, 1}, {&fresh, {-1}, 1}});
  }

  void tops() {
    Logits logits = reference_.after(main_.text);
    for (int k : {1, 5, kMaxTop}) check_top(kernels_, logits, k);
    for (float& logit : logits) logit = std::floor(logit);  // makes ties
    check_top(kernels_, logits, kMaxTop);
    check_top(kernels_, Logits(logits.begin(), logits.begin() + 7), 7);
    for (size_t i = 1; i < logits.size(); ++i)
      if (i != 3 && i != 100) logits[i] = -INFINITY;  // as a grammar masks them
    check_top(kernels_, logits, 6);
  }

  Engine engine_;
  const Kernels& kernels_;
  Reference& reference_;
  const int vocabulary_;
  Random random_{2};
  Conversation main_;
  Tokens head_;
};

int check_products(const std::vector<const Kernels*>& sets) {
  int failures = 0;
  for (const WeightFormat& format : weight_formats()) {
    for (bool extreme : {false, true}) {
      ProductCheck check(format, extreme);
      const Logits expected = check.multiply(*sets.front(), ProductCheck::kRows);
      const bool right = check.is_right(expected);
      for (const Kernels* set : sets) {
        for (int rows = 1; rows <= ProductCheck::kRows; ++rows) {
          if (right && same_bits(check.multiply(*set, rows).data(), expected.data(), rows * kPanel))
            continue;
          std::printf("failed: %s, type %s, %d rows\n", set->name, format.name, rows);
          ++failures;
        }
      }
    }
  }
  return failures;
}

int check_attention(const std::vector<const Kernels*>& sets) {
  const AttentionCheck check;
  int failures = 0;
  for (const auto& [bits, most_error] : {std::pair{16, 0.0005}, {8, 0.02}, {4, 0.13}}) {
    const Logits expected = check.attend(*sets.front(), bits, AttentionCheck::kQueries);
    const double error = check.error(expected);
    for (const Kernels* set : sets) {
      for (int count : {1, 2, 3, 5, 10, AttentionCheck::kQueries}) {
        const Logits found = check.attend(*set, bits, count);
        if (error < most_error && same_bits(found.data(), expected.data(), found.size())) continue;
        std::printf("failed: %s, %d-bit cache, %d queries, error %g\n", set->name, bits, count, error);
        ++failures;
      }
    }
  }
  return failures;
}

// Under emulation, one count of threads is enough: they share their work alike on any CPU.
int check_all(bool all_thread_counts, const char* only_model) {
  const std::vector<const Kernels*> sets = supported_kernels();
  uint64_t hash = 0xcbf29ce484222325;
  int failures = check_products(sets) + check_attention(sets);
  for (const CheckModel& model : check_models()) {
    if (only_model && std::strcmp(only_model, model.name) != 0) continue;
    Reference reference(model);
    for (const Kernels* set : sets) {
      for (int threads = 1; threads <= 3; ++threads) {
        if (threads != 2 && (!all_thread_counts || set == sets.front())) continue;
        try {
          Trial(model, *set, threads, reference).run(threads == 2);
        } catch (const std::exception& fault) {
          std::printf("failed: %s, model \"%s\", %d threads: %s\n", set->name, model.name, threads,
                      fault.what());
          ++failures;
        }
      }
    }
    reference.add_to_hash(hash);
  }
  std::printf("sets:");
  for (const Kernels* set : sets) std::printf(" %s", set->name);
  std::printf("\nhash: %016llx\n", static_cast<unsigned long long>(hash));
  return failures > 0;
}

}  // namespace
}  // namespace edgespec

// Usage: kernel_check [--emulated [MODEL]]
int main(int count, char** arguments) {
  return edgespec::check_all(count < 2, count > 2 ? arguments[2] : nullptr);
}
