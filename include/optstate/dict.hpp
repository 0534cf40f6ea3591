#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

#include "optstate/detail/key_view.hpp"

namespace optstate {

/// A hash map that keeps insertion order, as Python's dict does. Inserting or erasing invalidates
/// references, and keys must not be changed through an iterator. Const use is thread-safe.
template <class V, class K = std::string>
class Dict {
 public:
  using key_type = K;
  using mapped_type = V;
  using value_type = std::pair<K, V>;

  Dict() = default;
  Dict(std::initializer_list<value_type> entries) {
    for (const value_type& entry : entries) (*this)[entry.first] = entry.second;
  }

  auto begin() { return entries_.begin(); }
  auto end() { return entries_.end(); }
  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }
  std::size_t size() const { return entries_.size(); }
  bool empty() const { return entries_.empty(); }

  void reserve(std::size_t count) {
    entries_.reserve(count);
    make_room_in_index(count);
  }

  /// The key's place in the order, or size() if it is absent.
  std::size_t position(detail::KeyView key) const {
    if (!index_.empty()) {
      const Slot& slot = index_[probe(key, key.hash())];
      return slot.count == 0 ? size() : slot.count - 1;
    }
    std::size_t i = 0;
    while (i < size() && detail::KeyView(entries_[i].first) != key) ++i;
    return i;
  }

  bool contains(detail::KeyView key) const { return position(key) < size(); }

  /// Null if the key is absent.
  const V* find(detail::KeyView key) const {
    const std::size_t i = position(key);
    return i < size() ? &entries_[i].second : nullptr;
  }
  V* find(detail::KeyView key) { return const_cast<V*>(std::as_const(*this).find(key)); }

  /// Throws Error if the key is absent.
  const V& at(detail::KeyView key) const {
    const V* const value = find(key);
    if (value == nullptr) detail::throw_missing_key(key);
    return *value;
  }
  V& at(detail::KeyView key) { return const_cast<V&>(std::as_const(*this).at(key)); }

  /// Adds a default value if the key is absent.
  V& operator[](K key) { return entries_[emplace(std::move(key), V())].second; }

  /// Returns false, and changes nothing, if the key is present.
  bool insert(K key, V value) {
    const std::size_t old_size = size();
    return emplace(std::move(key), std::move(value)) == old_size;
  }

  /// Takes linear time. Returns whether the key was present.
  bool erase(detail::KeyView key) {
    const std::size_t i = position(key);
    if (i == size()) return false;
    entries_.erase(entries_.begin() + static_cast<std::ptrdiff_t>(i));
    index_.clear();
    make_room_in_index(size());
    return true;
  }

 private:
  struct Slot {
    std::uint32_t hash = 0;
    std::uint32_t count = 0;  // Position plus one; zero when free.
  };
  static constexpr std::size_t kLargestUnindexed = 16;

  std::size_t probe(detail::KeyView key, std::uint32_t hash) const {
    const std::size_t mask = index_.size() - 1;
    for (std::size_t i = hash & mask;; i = (i + 1) & mask) {
      const Slot& slot = index_[i];
      if (slot.count == 0) return i;
      if (slot.hash == hash && detail::KeyView(entries_[slot.count - 1].first) == key) return i;
    }
  }

  std::size_t emplace(K&& key, V&& value) {
    make_room_in_index(size() + 1);
    if (index_.empty()) {
      const std::size_t i = position(key);
      if (i == size()) entries_.emplace_back(std::move(key), std::move(value));
      return i;
    }
    const std::uint32_t hash = detail::KeyView(key).hash();
    Slot& slot = index_[probe(key, hash)];
    if (slot.count == 0) {
      entries_.emplace_back(std::move(key), std::move(value));
      slot = {hash, static_cast<std::uint32_t>(size())};
    }
    return slot.count - 1;
  }

  void make_room_in_index(std::size_t count) {
    const std::size_t slots = count + (count / 2);
    if (count <= kLargestUnindexed || slots <= index_.size()) return;
    index_.assign(std::bit_ceil(slots), {});
    for (std::uint32_t i = 0; i < size(); ++i) {
      const detail::KeyView key(entries_[i].first);
      const std::uint32_t hash = key.hash();
      index_[probe(key, hash)] = {hash, i + 1};
    }
  }

  std::vector<value_type> entries_;
  std::vector<Slot> index_;
};

}  // namespace optstate
