#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "burnish/comm/transport.h"
#include "burnish/comm/wait_times.h"

namespace burnish::comm {

/// The `rank`th of `ranks` nearly equal stretches of `total` things.
struct Range {
  int64_t first = 0;
  int64_t size = 0;

  static Range partition(int64_t total, int64_t rank, int64_t ranks) {
    return {total * rank / ranks, total * (rank + 1) / ranks - total * rank / ranks};
  }
  [[nodiscard]] int64_t end() const { return first + size; }
  [[nodiscard]] Range intersect(const Range& other) const {
    const int64_t start = std::max(first, other.first);
    return {start, std::max<int64_t>(std::min(end(), other.end()) - start, 0)};
  }
};

/// Some ranks, which must all make the same calls in the same order. A call returns when it is
/// done, and throws RunError if a rank is lost. In a group of one, each does next to nothing.
class Group {
 public:
  Group() = default;
  Group(std::shared_ptr<Transport> link, const char* axis,
        WaitCause cause = WaitCause::kCommunication);

  [[nodiscard]] int64_t rank() const { return rank_; }
  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] bool is_single_rank() const { return size_ == 1; }
  [[nodiscard]] Range shard_range(int64_t total) const {
    return Range::partition(total, rank_, size_);
  }
  /// This rank's rows, of a number that divides evenly. An undefined tensor stays so.
  [[nodiscard]] Tensor local_shard(const Tensor& all) const { return shard_of(all, rank_); }

  /// Sums in place. The values travel as `wire`, or else as they are.
  void all_reduce(const Tensor& values, std::optional<at::ScalarType> wire = {}) const;
  /// Fills the other ranks' parts.
  void all_gather(const Tensor& all) const;
  /// own = the sum of the ranks' `part_of(all)`, which `own` may be.
  void reduce_scatter(const Tensor& own, const Tensor& all,
                      std::optional<at::ScalarType> wire = {}) const;

  /// These return at once. Between two ranks, messages arrive in order.
  [[nodiscard]] Work send(const Tensor& values, int64_t to) const;
  [[nodiscard]] Work recv(const Tensor& values, int64_t from) const;
  /// Sends each rank its count of `out`'s rows, and fills `in` with theirs.
  [[nodiscard]] Work all_to_all(const Tensor& in, const Tensor& out,
                                const std::vector<int64_t>& in_counts,
                                const std::vector<int64_t>& out_counts) const;

  // The rest is on the host. Ranks that give different `purpose`s are out of step, and are named.

  [[nodiscard]] std::vector<std::string> all_gather_object(const std::string& purpose,
                                                           const std::string& bytes) const;
  template <class T>
  [[nodiscard]] std::vector<std::vector<T>> all_gather_object(const std::string& purpose,
                                                              const std::vector<T>& values) const {
    const std::string own(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T));
    std::vector<std::vector<T>> all;
    for (const std::string& bytes : all_gather_object(purpose, own)) {
      std::vector<T>& next = all.emplace_back(bytes.size() / sizeof(T));
      bytes.copy(reinterpret_cast<char*>(next.data()), next.size() * sizeof(T));
    }
    return all;
  }
  [[nodiscard]] std::vector<double> host_sum(const std::string& purpose,
                                             const std::vector<double>& values) const;
  [[nodiscard]] int64_t host_max(const std::string& purpose, int64_t value) const;
  [[nodiscard]] bool host_any(const std::string& purpose, bool value) const {
    return host_max(purpose, value ? 1 : 0) > 0;
  }
  /// Only checks that all ranks have come for the same purpose.
  void barrier(const std::string& purpose) const {
    static_cast<void>(all_gather_object(purpose, ""));
  }
  /// Gives each rank's result. If any throws, all throw the first such error.
  std::vector<std::string> run_on_all_ranks(const std::string& purpose,
                                            const std::function<std::string()>& work) const;
  /// The first rank works, and all wait for it and share its fate.
  void run_on_rank_zero(const std::string& purpose, const std::function<void()>& work) const;

 private:
  [[nodiscard]] Tensor shard_of(const Tensor& all, int64_t rank) const;
  /// Runs `work` as a wait, and explains its failure.
  void timed_wait(const std::string& what, at::Device device,
                  const std::function<void()>& work) const;
  /// Sends `out(rank)` to each other rank, and fills `in(rank)` from it.
  void pairwise_send_recv(const std::function<Tensor(int64_t)>& out,
                          const std::function<Tensor(int64_t)>& in) const;
  [[nodiscard]] std::vector<std::string> all_gather_padded(const std::string& bytes,
                                                           int64_t size) const;

  std::shared_ptr<Transport> transport_;
  const char* axis_ = "";
  WaitCause cause_ = WaitCause::kCommunication;
  int64_t rank_ = 0;
  int64_t size_ = 1;
};

}  // namespace burnish::comm
