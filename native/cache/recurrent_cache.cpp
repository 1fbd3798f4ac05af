#include "recurrent_cache.h"

#include <algorithm>
#include <cstring>

namespace edgespec {

size_t RecurrentCache::bytes_beyond(const RecurrentCache& other) const {
  size_t bytes = state_ && state_ != other.state_ ? state_bytes() : 0;
  for (int position = first_; position < length(); ++position)
    if (position >= other.length() || record(position - length()) != other.record(position - other.length()))
      bytes += record_bytes();
  return bytes;
}

float* RecurrentCache::record(int node) const {
  if (node < -int(committed_.size())) return nullptr;
  return reinterpret_cast<float*>((node < 0 ? committed_.end()[node] : pending_[node]).get());
}

void RecurrentCache::add_records(PagePool& pool, size_t pending_nodes) {
  while (pending_.size() < pending_nodes) pool.make_writable(pending_.emplace_back(), record_bytes());
}

float* RecurrentCache::state(PagePool& pool, bool will_change) {
  if (!state_) std::memset(pool.make_writable(state_, state_bytes()), 0, state_bytes());
  return reinterpret_cast<float*>(will_change ? pool.make_writable(state_, state_bytes()) : state_.get());
}

void RecurrentCache::note_folded(int settled) {
  folded_ = length() + settled;
  release_folded();
  for (int node = 0; length() + node < first_needed(folded_); ++node) pending_[node].reset();
}

void RecurrentCache::release_folded() {
  for (; first_ < first_needed(folded_) && !committed_.empty(); ++first_) committed_.pop_front();
}

void RecurrentCache::commit(const std::vector<int>& path) {
  for (int node : path) committed_.push_back(pending_[node]);
  release_folded();
}

void RecurrentCache::truncate(int length) {
  if (length == 0) state_.reset(), first_ = folded_ = 0;
  committed_.resize(length - first_);
  pending_.clear();
}

void RecurrentCache::save(std::vector<uint8_t>& bytes) const {
  const auto append = [&](const void* from, size_t size) {
    bytes.resize(bytes.size() + size);
    if (from) std::memcpy(bytes.data() + bytes.size() - size, from, size);
  };
  append(&folded_, sizeof folded_);
  append(state_.get(), state_bytes());
  for (const PageRef& record : committed_) append(record.get(), record_bytes());
}

size_t RecurrentCache::load(PagePool* pool, int length, const uint8_t* bytes, size_t size) {
  int folded = -1;
  if (size >= sizeof folded) std::memcpy(&folded, bytes, sizeof folded);
  require(folded >= 0 && folded <= length, "a state's position is out of range");
  const int first = first_needed(folded);
  const size_t taken = sizeof folded + state_bytes() + (length - first) * record_bytes();
  require(taken <= size, "a state is cut short");
  if (!pool) return taken;
  truncate(0);
  bytes += sizeof folded;
  if (shape_.state) std::memcpy(pool->make_writable(state_, state_bytes()), bytes, state_bytes());
  bytes += state_bytes();
  for (first_ = first, folded_ = folded; this->length() < length; bytes += record_bytes()) {
    PageRef record;
    std::memcpy(pool->make_writable(record, record_bytes()), bytes, record_bytes());
    committed_.push_back(std::move(record));
  }
  return taken;
}

}  // namespace edgespec
