// Checks that every kernel set, thread count and way of batching gives the very bits that the
// scalar set gives one token at a time. Prints the sets, and a hash to compare between machines.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <stdexcept>

#include "../dispatch.h"
#include "check_models.h"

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

class Reference {
 public:
  explicit Reference(const CheckModel& model)
      : decoder_(std::make_shared<Pool>(1), *supported_kernels().front(), model.shape) {
    fill(decoder_, model.shape, model.extras, Random(1));
  }

  const Logits& after(const Tokens& text) {
    Logits& logits = known_[text];
    if (!logits.empty()) return logits;
    logits.resize(decoder_.weights().head().rows);
    const auto fork = std::mismatch(text.begin(), text.end() - 1, fed_.begin(), fed_.end()).first;
    for (size_t i = decoder_.truncate(int(fork - text.begin())); i < text.size(); ++i) {
      decoder_.forward({text[i]}, {-1}, 1, logits.data());
      decoder_.commit({0});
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
  Decoder decoder_;
  Tokens fed_;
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

// One decoder's way through a text, checked against the reference at every output.
class Trial {
 public:
  Trial(const CheckModel& model, const Kernels& kernels, int threads, Reference& reference)
      : decoder_(std::make_shared<Pool>(threads), kernels, model.shape),
        kernels_(kernels),
        reference_(reference),
        vocabulary_(model.shape.vocabulary) {
    fill(decoder_, model.shape, model.extras, Random(1));
  }

  // The trees straddle positions 128 and 192, where the precise window moves.
  void run() {
    for (int i = 0; i < 3; ++i) chain("one token", 1, 1);
    for (int rows = 2; rows <= 9; ++rows) chain("a chain", rows, rows);
    chain("a prompt", Decoder::kMaxRows, 2);
    chain("a prompt", 14, 0);
    tree();
    chain("a prompt", 189 - decoder_.length(), 1);
    tree();
    while (decoder_.length() < 198) chain("one token", 1, 1);
    truncate(195);
    truncate(150);
    trimmed_head();
    tops();
  }

 private:
  void forward(const char* what, const Tokens& parents, int outputs) {
    Tokens tokens;
    for (int parent : parents) {
      tokens.push_back(random_.below(vocabulary_));
      Tokens text = parent < 0 ? text_ : texts_[parent];
      text.push_back(tokens.back());
      texts_.push_back(std::move(text));
      parents_.push_back(parent);
    }
    const size_t width = head_.empty() ? vocabulary_ : head_.size();
    Logits logits(outputs * width);
    decoder_.forward(tokens, parents, outputs, logits.data());
    for (int row = 0; row < outputs; ++row) {
      const Tokens& text = texts_[texts_.size() - outputs + row];
      const Logits& expected = reference_.after(text);
      for (size_t i = 0; i < width; ++i)
        if (!same_bits(&logits[row * width + i], &expected[head_.empty() ? i : head_[i]], 1))
          throw std::runtime_error(std::string("logits differ for ") + what + " at length " +
                                   std::to_string(text.size()));
    }
  }

  void commit(int leaf) {
    Tokens path;
    for (int node = leaf; node >= 0; node = parents_[node]) path.insert(path.begin(), node);
    decoder_.commit(path);
    text_ = texts_[leaf];
    texts_.clear();
    parents_.clear();
  }

  void chain(const char* what, int rows, int outputs) {
    Tokens parents(rows);
    std::iota(parents.begin(), parents.end(), -1);
    forward(what, parents, outputs);
    commit(rows - 1);
  }

  void tree() {
    // Node 0 stays a leaf, so that every entry of the committed path has to move.
    forward("a tree", {-1, -1, 1}, 3);
    for (int rows : {13, 1, 6}) {
      Tokens parents;
      for (int node = int(texts_.size()); int(parents.size()) < rows; ++node)
        parents.push_back(node - 1 - random_.below(std::min(node - 1, 5)));
      forward("a tree", parents, rows);
    }
    commit(int(texts_.size()) - 1);
    chain("a token after a tree", 1, 1);
  }

  void truncate(int length) {
    const int reached = decoder_.truncate(length);
    expect(reached <= length && reached == decoder_.length(), "truncate reports a wrong length");
    text_.resize(reached);
    chain("a chain after truncate", 5, 5);
  }

  void trimmed_head() {
    for (int keep : {0, 20}) {
      Tokens tokens(37);
      for (int& token : tokens) token = random_.below(vocabulary_);
      decoder_.weights().trim_head(keep, tokens);
      head_.resize(keep);
      head_.insert(head_.end(), tokens.begin(), tokens.end());
      chain("a trimmed head", 3, 3);
    }
    decoder_.weights().trim_head(0, {});
    head_.clear();
    chain("a restored head", 1, 1);
  }

  void tops() {
    Logits logits = reference_.after(text_);
    for (int k : {1, 5, kMaxTop}) check_top(kernels_, logits, k);
    for (float& logit : logits) logit = std::floor(logit);  // makes ties
    check_top(kernels_, logits, kMaxTop);
    check_top(kernels_, Logits(logits.begin(), logits.begin() + 7), 7);
    for (size_t i = 1; i < logits.size(); ++i)
      if (i != 3 && i != 100) logits[i] = -INFINITY;  // as a grammar masks them
    check_top(kernels_, logits, 6);
  }

  Decoder decoder_;
  const Kernels& kernels_;
  Reference& reference_;
  const int vocabulary_;
  Random random_{2};
  Tokens text_, head_, parents_;
  std::vector<Tokens> texts_;  // of each pending node
};

int check_all() {
  const std::vector<const Kernels*> sets = supported_kernels();
  uint64_t hash = 0xcbf29ce484222325;
  int failures = 0;
  for (const CheckModel& model : check_models()) {
    Reference reference(model);
    for (const Kernels* set : sets) {
      for (int threads = 1; threads <= 3; ++threads) {
        try {
          Trial(model, *set, threads, reference).run();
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

int main() { return edgespec::check_all(); }
