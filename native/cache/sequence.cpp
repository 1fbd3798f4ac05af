#include "sequence.h"

#include <algorithm>

#include "../kernels/layout.h"

namespace edgespec {

Sequence::Sequence(std::shared_ptr<const Model> model, std::shared_ptr<PagePool> pages,
                   std::shared_ptr<Pool> pool)
    : model_(std::move(model)),
      pages_(std::move(pages)),
      pool_(std::move(pool)),
      misses_(model_->sublayers.size()),
      added_head_{0, model_->shape.hidden, model_->whole_head().format, {}} {
  for (const LayerShape& layer : model_->shape.layers) caches_.emplace_back(layer.mixer);
  truncate(0);
}

size_t Sequence::kv_bytes() const {
  size_t bytes = 0;
  for (const LayerCache& cache : caches_) bytes += cache.bytes(length_);
  return bytes;
}

size_t Sequence::bytes_beyond(const Sequence& other) const {
  require(model_ == other.model_, "the sequences belong to different models");
  size_t bytes = 0;
  for (size_t i = 0; i < caches_.size(); ++i) bytes += caches_[i].bytes_beyond(other.caches_[i]);
  return bytes;
}

int Sequence::reachable(int length) const {
  require(length >= 0, "the length is negative");
  length = model_->shape.salient_share > 0 ? 0 : std::min(length, whole_);
  const auto resumable = [&](const LayerCache& cache) { return cache.can_resume_at(length); };
  while (!std::all_of(caches_.begin(), caches_.end(), resumable))
    length = (length - 1) / kPage * kPage;
  return length;
}

Sequence Sequence::fork() {
  Sequence copy = *this;
  copy.drop_pending();
  for (size_t i = 0; i < caches_.size(); ++i) caches_[i].share_with(copy.caches_[i]);
  return copy;
}

// Pages go back only now, so a fork after a commit can still rewind to anywhere in that pass.
void Sequence::add_pending(const std::vector<Node>& nodes) {
  if (pending_.empty())
    for (LayerCache& cache : caches_) cache.release_unread(length_);
  pending_.insert(pending_.end(), nodes.begin(), nodes.end());
}

void Sequence::commit(const std::vector<int>& path) {
  int last = -1;
  for (int node : path) {
    require(node >= 0 && node < int(pending_.size()) && pending_[node].parent == last,
            "the path is no chain from the root");
    last = node;
  }
  const auto settle = [&](int layer, int) { caches_[layer].commit(path, length_); };
  if (last >= int(path.size())) pool_->run(int(caches_.size()), settle);
  else for (int layer = 0; layer < int(caches_.size()); ++layer) settle(layer, 0);  // nothing moves

  for (int node : path) {
    if (whole_ == length_ && pending_[node].whole) ++whole_;
    ++length_;
  }
  keep_misses(last);
  drop_pending();
}

void Sequence::drop_pending() {
  keep_misses(-1);
  pending_.clear();
  for (LayerCache& cache : caches_) cache.slots.drop_pending();
}

int Sequence::truncate(int length) {
  length = reachable(length);
  for (LayerCache& cache : caches_) {
    cache.truncate(length);
    if (model_->shape.salient_share > 0) cache.start_tally();
  }
  pending_.clear();
  for (std::vector<float>& misses : misses_) misses.clear();
  return whole_ = length_ = length;
}

void Sequence::end_prompt() {
  drop_pending();
  for (LayerCache& cache : caches_)
    if (cache.tallies()) cache.keep_salient(*pages_, model_->shape.salient_share);
}

void Sequence::check_range(int start, int end, int most) const {
  require(model_->shape.salient_share == 0, "ZipCache's pages cannot be stored");
  require(start >= 0 && start % kPage == 0 && start <= end && end <= most, "no such pages");
}

std::vector<uint8_t> Sequence::save_pages(int start, int end) const {
  check_range(start, end, whole_);
  std::vector<uint8_t> bytes;
  for (const LayerCache& cache : caches_)
    for (const PageStore& store : cache.stores())
      for (int page = start / kPage; page * kPage < end; ++page) store.save(page, bytes);
  return bytes;
}

void Sequence::load_pages(int start, int end, const uint8_t* bytes, size_t size) {
  check_range(start, end, model_->shape.context);
  require(length_ == 0 && pending_.empty(), "pages are loaded only into an empty sequence");
  for (bool checked : {false, true}) {
    size_t at = 0;
    for (LayerCache& cache : caches_)
      for (PageStore& store : cache.stores())
        for (int page = start / kPage; page * kPage < end; ++page) {
          require(at < size, "the pages are cut short");
          if (!bytes[at++]) continue;
          if (checked) store.load(*pages_, page, bytes + at);
          at += store.page_bytes();
        }
    require(at == size, "the pages have another shape");
  }
}

int Sequence::resume(int length) {
  check_range(0, length, model_->shape.context);
  require(length_ == 0 && pending_.empty(), "only an empty sequence can resume");
  for (LayerCache& cache : caches_) cache.resume(length);
  whole_ = length_ = length;
  return truncate(length);
}

void Sequence::extend_head(int keep, const std::vector<int>& tokens) {
  const Matrix& whole = model_->whole_head();
  require(keep >= 0 && keep <= added_head_.rows && keep + tokens.size() <= size_t(whole.rows),
          "the trimmed head's size is out of range");
  model_->check_tokens(tokens);
  added_head_.rows = keep;
  head_pages_.resize(divide_up(keep + int(tokens.size()), kPanel));
  added_head_.panels.resize(head_pages_.size());
  for (int token : tokens) {
    const int panel = added_head_.rows / kPanel;
    added_head_.panels[panel] = pages_->make_writable(head_pages_[panel], whole.panel_bytes());
    added_head_.copy_row(added_head_.rows++, whole, token);
  }
}

float* Sequence::miss(size_t sublayer, int node) {
  const size_t hidden = model_->shape.hidden;
  misses_[sublayer].resize((pending_.size() + 1) * hidden);
  return misses_[sublayer].data() + (node + 1) * hidden;
}

// The last committed token's misses move to the front, and the pending nodes' are dropped.
void Sequence::keep_misses(int node) {
  const size_t hidden = model_->shape.hidden;
  for (std::vector<float>& misses : misses_) {
    if (misses.size() < (node + 2) * hidden) {
      misses.clear();
      continue;
    }
    if (node >= 0) std::copy_n(misses.data() + (node + 1) * hidden, hidden, misses.data());
    misses.resize(hidden);
  }
}

}  // namespace edgespec
