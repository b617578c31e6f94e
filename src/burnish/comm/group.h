#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "burnish/comm/transport.h"
#include "burnish/comm/wait_times.h"

namespace burnish::comm {

/// The half-open interval [first, first + size).
struct Range {
  int64_t first = 0;
  int64_t size = 0;

  /// Part `rank` of [0, total) split into `ranks` nearly equal parts.
  static Range partition(int64_t total, int64_t rank, int64_t ranks) {
    return {total * rank / ranks, total * (rank + 1) / ranks - total * rank / ranks};
  }
  [[nodiscard]] int64_t end() const { return first + size; }
  [[nodiscard]] Range intersect(const Range& other) const {
    const int64_t start = std::max(first, other.first);
    return {start, std::max<int64_t>(std::min(end(), other.end()) - start, 0)};
  }
};

/// A process group. Its ranks must all make the same calls in the same order. Calls block, and
/// throw RunError if a rank is lost. In a group of one rank they are no-ops.
class Group {
 public:
  Group() = default;
  Group(std::shared_ptr<Transport> transport, const char* axis,
        WaitCause cause = WaitCause::kCommunication);

  [[nodiscard]] int64_t rank() const { return rank_; }
  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] bool is_single_rank() const { return size_ == 1; }
  [[nodiscard]] Range shard_range(int64_t total) const {
    return Range::partition(total, rank_, size_);
  }
  /// This rank's slice of dimension 0, which must divide evenly. An undefined tensor passes
  /// through.
  [[nodiscard]] Tensor local_shard(const Tensor& all) const { return shard_of(all, rank_); }

  /// Sums in place. With `comm_dtype`, the values are cast to it for the transfer.
  void all_reduce(const Tensor& values, std::optional<at::ScalarType> comm_dtype = {}) const;
  /// In place: `local_shard(all)` is the input, and the other ranks' shards are filled in.
  void all_gather(const Tensor& all) const;
  /// local = this rank's shard of `all`, summed over the ranks. It may alias `local_shard(all)`.
  void reduce_scatter(const Tensor& local, const Tensor& all,
                      std::optional<at::ScalarType> comm_dtype = {}) const;

  /// Asynchronous. Messages between two ranks arrive in order.
  [[nodiscard]] Work send(const Tensor& values, int64_t to) const;
  [[nodiscard]] Work recv(const Tensor& values, int64_t from) const;
  /// Sends out_counts[r] rows of `out` to rank r, and receives in_counts[r] rows of `in` from it.
  [[nodiscard]] Work all_to_all(const Tensor& in, const Tensor& out,
                                const std::vector<int64_t>& in_counts,
                                const std::vector<int64_t>& out_counts) const;

  // The remaining collectives carry host values. `purpose` labels the call: if ranks give different
  // labels they have diverged, and the error names what each was doing.

  [[nodiscard]] std::vector<std::string> all_gather_object(const std::string& purpose,
                                                           const std::string& bytes) const;
  template <class T>
  [[nodiscard]] std::vector<std::vector<T>> all_gather_object(const std::string& purpose,
                                                              const std::vector<T>& values) const {
    const std::string local(reinterpret_cast<const char*>(values.data()),
                            values.size() * sizeof(T));
    std::vector<std::vector<T>> all;
    for (const std::string& bytes : all_gather_object(purpose, local)) {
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
  /// Runs `work` on every rank and gathers the results. If any rank throws, all throw the error of
  /// the lowest such rank.
  std::vector<std::string> run_on_all_ranks(const std::string& purpose,
                                            const std::function<std::string()>& work) const;
  /// Runs `work` on rank 0 while the others wait. If it throws, all ranks throw.
  void run_on_rank_zero(const std::string& purpose, const std::function<void()>& work) const;

 private:
  [[nodiscard]] Tensor shard_of(const Tensor& all, int64_t rank) const;
  /// Runs `work`, counts its time as waiting, and turns a transport failure into a RunError.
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
