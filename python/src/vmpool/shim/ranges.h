// Best fit within memory that must keep its addresses. Plain arithmetic, with nothing of CUDA.
#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

namespace vmpool_torch {

class Ranges {
 public:
  // Neighbours join if they agree in all fields.
  struct Family {
    void* stream;
    int serial;
    const char* tag = nullptr;
  };

  struct Run {
    char* start;
    size_t size;
    Family family;
  };

  void add(Run run) { make_free(ranges_.emplace(run.start, Range{run.size, run.family}).first); }

  // The shortest free range that will do, or null. Ties go by serial before address, so that all
  // ranks of a job choose alike. With `whole`, the rest of the range is not left free.
  char* take(size_t size, void* stream, bool whole, const char* tag = nullptr) {
    auto best = free_.lower_bound({{stream, tag}, size, 0, nullptr});
    if (best == free_.end() || std::get<Users>(*best) != Users{stream, tag}) return nullptr;
    char* start = std::get<char*>(*best);
    take_at(start, whole ? std::get<size_t>(*best) : size);
    return start;
  }

  // False unless all of that is free.
  bool take_at(char* start, size_t size) {
    auto range = around(start);
    if (range == ranges_.end() || !range->second.is_free || start + size > end_of(range))
      return false;
    auto [before, end] = std::pair(range->first, end_of(range));
    Family family = range->second.family;
    erase(range);
    ranges_.emplace(start, Range{size, family});
    if (before < start) add({before, static_cast<size_t>(start - before), family});
    if (start + size < end) add({start + size, static_cast<size_t>(end - start) - size, family});
    return true;
  }

  // Takes back what `take` or `take_at` gave.
  void give_back(char* start) { make_free(ranges_.find(start)); }

  bool has_free() const { return !free_.empty(); }
  bool contains(char* address) { return around(address) != ranges_.end(); }

  // The stretches that would be single ranges if all were free, by address.
  std::vector<Run> runs() const {
    std::vector<Run> runs;
    for (auto range = ranges_.begin(); range != ranges_.end(); ++range) {
      if (runs.empty() || !are_joined(std::prev(range), range)) {
        runs.push_back({range->first, 0, range->second.family});
      }
      runs.back().size += range->second.size;
    }
    return runs;
  }

  // Forgets a run if all of it is free, and says whether it did.
  bool remove(Run run) { return take_at(run.start, run.size) && ranges_.erase(run.start) != 0; }

 private:
  struct Range {
    size_t size;
    Family family;
    bool is_free = false;
  };
  using Map = std::map<char*, Range>;
  using Users = std::pair<void*, const char*>;
  using Key = std::tuple<Users, size_t, int, char*>;

  static char* end_of(Map::const_iterator range) { return range->first + range->second.size; }

  static Key key_of(Map::const_iterator range) {
    auto [stream, serial, tag] = range->second.family;
    return {{stream, tag}, range->second.size, serial, range->first};
  }

  static bool are_joined(Map::const_iterator low, Map::const_iterator high) {
    Family ours = low->second.family, theirs = high->second.family;
    return end_of(low) == high->first && ours.stream == theirs.stream &&
           ours.serial == theirs.serial && ours.tag == theirs.tag;
  }

  Map::iterator around(char* address) {
    auto after = ranges_.upper_bound(address);
    bool is_inside = after != ranges_.begin() && address < end_of(std::prev(after));
    return is_inside ? std::prev(after) : ranges_.end();
  }

  void erase(Map::iterator range) {
    free_.erase(key_of(range));
    ranges_.erase(range);
  }

  void make_free(Map::iterator range) {
    auto next = std::next(range);
    if (next != ranges_.end() && next->second.is_free && are_joined(range, next)) {
      range->second.size += next->second.size;
      erase(next);
    }
    if (range != ranges_.begin()) {
      if (auto last = std::prev(range); last->second.is_free && are_joined(last, range)) {
        free_.erase(key_of(last));
        last->second.size += range->second.size;
        erase(std::exchange(range, last));
      }
    }
    range->second.is_free = true;
    free_.insert(key_of(range));
  }

  Map ranges_;
  std::set<Key> free_;
};

}  // namespace vmpool_torch
