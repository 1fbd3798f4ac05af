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
  const Shape& shape = model_->shape;
  for (size_t layer = 0; layer < shape.layers.size(); ++layer) {
    const AttentionShape* attention = shape.layers[layer].attention();
    places_.push_back(attention ? caches_.size() : recurrent_.size());
    if (!attention) recurrent_.emplace_back(shape.recurrence(layer));
    else if (attention->kv_source < 0) caches_.emplace_back(*attention);
  }
  truncate(0);
}

size_t Sequence::kv_bytes() const {
  size_t bytes = 0;
  for (const LayerCache& cache : caches_) bytes += cache.bytes(length_);
  for (const RecurrentCache& cache : recurrent_) bytes += cache.bytes();
  return bytes;
}

size_t Sequence::bytes_beyond(const Sequence& other) const {
  require(model_ == other.model_, "the sequences belong to different models");
  size_t bytes = 0;
  for (size_t i = 0; i < caches_.size(); ++i) bytes += caches_[i].bytes_beyond(other.caches_[i]);
  for (size_t i = 0; i < recurrent_.size(); ++i) bytes += recurrent_[i].bytes_beyond(other.recurrent_[i]);
  return bytes;
}

bool Sequence::tallies() const {
  return std::any_of(caches_.begin(), caches_.end(), [](const LayerCache& cache) { return cache.tallies(); });
}

int Sequence::reachable(int length) const {
  require(length >= 0, "the length is negative");
  length = model_->shape.salient_share > 0 ? 0 : std::min(length, whole_);
  const auto resumable = [&](const auto& cache) { return cache.can_resume_at(length); };
  while (!std::all_of(recurrent_.begin(), recurrent_.end(), resumable) ||
         !std::all_of(caches_.begin(), caches_.end(), resumable))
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
void Sequence::add_pending(const std::vector<Node>& nodes, int settled) {
  if (pending_.empty())
    for (LayerCache& cache : caches_) cache.release_unread(length_);
  pending_.insert(pending_.end(), nodes.begin(), nodes.end());
  if (!recurrent_.empty()) settled_ += settled;
}

void Sequence::commit(const std::vector<int>& path) {
  int last = -1;
  for (int node : path) {
    require(node >= 0 && node < int(pending_.size()) && pending_[node].parent == last,
            "the path is no chain from the root");
    last = node;
  }
  require(int(path.size()) >= settled_, "the path lacks nodes that were settled");
  for (RecurrentCache& cache : recurrent_) cache.commit(path);
  settled_ = 0;
  const auto keep = [&](int layer, int) { caches_[layer].commit(path, length_); };
  if (last >= int(path.size())) pool_->run(int(caches_.size()), keep);
  else for (int layer = 0; layer < int(caches_.size()); ++layer) keep(layer, 0);  // nothing moves

  for (int node : path) {
    if (whole_ == length_ && pending_[node].whole) ++whole_;
    ++length_;
  }
  keep_misses(last);
  drop_pending();
}

void Sequence::drop_pending() {
  if (settled_) truncate(0);
  for (RecurrentCache& cache : recurrent_) cache.drop_pending();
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
  for (RecurrentCache& cache : recurrent_) cache.truncate(length);
  pending_.clear(), settled_ = 0;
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
  if (end == length_ && !settled_)
    for (const RecurrentCache& cache : recurrent_) cache.save(bytes);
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
    if (at < size)
      for (RecurrentCache& cache : recurrent_)
        at += cache.load(checked ? pages_.get() : nullptr, end, bytes + at, size - at);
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
