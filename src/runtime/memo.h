#pragma once

#include <map>
#include <mutex>
#include <shared_mutex>
#include <utility>

namespace tilesieve::runtime {

// A thread-safe table of values that are made on first use and never move.
template <class Key, class Value>
class Memo {
 public:
  // `make` runs with no lock held, so a slow one delays nobody else. If threads race, the first result stays.
  template <class Make>
  const Value& get(const Key& key, const Make& make) {
    {
      const std::shared_lock lock(mutex_);
      if (const auto found = values_.find(key); found != values_.end()) return found->second;
    }
    Value value = make();
    const std::scoped_lock lock(mutex_);
    return values_.try_emplace(key, std::move(value)).first->second;
  }

 private:
  std::shared_mutex mutex_;
  std::map<Key, Value> values_;
};

}  // namespace tilesieve::runtime
