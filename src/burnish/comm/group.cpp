#include "burnish/comm/group.h"

#include <array>

#include "burnish/comm/queued_transfer.h"
#include "burnish/comm/watchdog.h"
#include "burnish/core/error.h"

namespace burnish::comm {
namespace {

Tensor as_type(const Tensor& values, at::ScalarType type) {
  if (values.scalar_type() == type && values.is_contiguous()) return values;
  return ops::empty(values.sizes(), values.options().dtype(type)).copy_(values);
}

/// A GPU's host can block behind a transfer before it has come to wait for it.
Work watched(Work done, const char* what, const char* axis, at::Device device) {
  auto queued = QueuedTransfer::begin(formatted("{} ({})", what, axis), device);
  if (!queued) return done;
  return [done = std::move(done), queued = std::move(queued)] {
    done();
    queued->mark_end();
  };
}

/// An exchange's first message. Most need no second.
struct Envelope {
  std::array<char, 56> purpose{};
  int64_t size = 0;
  std::array<char, 192> start{};
};

}  // namespace

Group::Group(std::shared_ptr<Transport> link, const char* axis, WaitCause cause)
    : transport_(std::move(link)),
      axis_(axis),
      cause_(cause),
      rank_(transport_->rank()),
      size_(transport_->size()) {}

Tensor Group::shard_of(const Tensor& all, int64_t rank) const {
  if (is_single_rank() || !all.defined()) return all;
  expect(all.size(0) % size_ == 0, "Group: {} rows do not divide over {} ranks", all.size(0),
         size_);
  return all.narrow(0, all.size(0) / size_ * rank, all.size(0) / size_);
}

void Group::timed_wait(const std::string& what, at::Device device,
                       const std::function<void()>& work) const {
  const std::string place = formatted("{} ({})", what, axis_);
  const WaitScope waiting(place, cause_, device);
  const auto queued = QueuedTransfer::begin(place, device);
  try {
    work();
    if (queued) queued->mark_end();
  } catch (const std::logic_error&) {
    throw;
  } catch (const RunError&) {
    throw;
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const std::exception& error) {
    const std::string_view text = error.what();
    throw RunError(Watchdog::explain(formatted("Communication between the ranks failed in {}: {}",
                                               what, text.substr(0, text.find('\n')))));
  }
}

void Group::pairwise_send_recv(const std::function<Tensor(int64_t)>& out,
                               const std::function<Tensor(int64_t)>& in) const {
  std::vector<Work> pending;
  for (int64_t step = 1; step < size_; ++step) {
    const int64_t from = (rank_ + size_ - step) % size_;
    const int64_t to = (rank_ + step) % size_;
    pending.push_back(transport_->recv(in(from), from));
    pending.push_back(transport_->send(out(to), to));
  }
  for (const Work& done : pending) done();
}

void Group::all_reduce(const Tensor& values, std::optional<at::ScalarType> wire) const {
  if (is_single_rank() || values.numel() == 0) return;
  const Tensor sent = as_type(values, wire.value_or(values.scalar_type()));
  timed_wait("an all-reduce", values.device(), [&] { transport_->all_reduce(sent)(); });
  if (!sent.is_same(values)) values.copy_(sent);
}

// Gloo's own all-gather copies through a new buffer, and its reduce-scatter is a whole all-reduce.
// Pairs of sends and receives move each byte once.

void Group::all_gather(const Tensor& all) const {
  if (is_single_rank() || all.numel() == 0) return;
  timed_wait("an all-gather", all.device(), [&] {
    if (!all.is_cpu()) return transport_->all_gather(all, local_shard(all))();
    pairwise_send_recv([&](int64_t) { return local_shard(all); },
                       [&](int64_t from) { return shard_of(all, from); });
  });
}

void Group::reduce_scatter(const Tensor& own, const Tensor& all,
                           std::optional<at::ScalarType> wire) const {
  const at::ScalarType type = wire.value_or(all.scalar_type());
  if (is_single_rank() || all.numel() == 0) {
    if (!own.is_alias_of(all)) own.copy_(all);
    return;
  }
  const Tensor sent = as_type(all, type);
  if (!all.is_cpu()) {
    const Tensor sum = own.scalar_type() == type ? own : local_shard(sent);
    timed_wait("a reduce-scatter", all.device(), [&] { transport_->reduce_scatter(sum, sent)(); });
    if (!sum.is_same(own)) own.copy_(sum);
    return;
  }
  Tensors received;
  timed_wait("a reduce-scatter", all.device(), [&] {
    pairwise_send_recv(
        [&](int64_t to) { return shard_of(sent, to); },
        [&](int64_t) { return received.emplace_back(ops::empty(own.sizes(), type)); });
  });
  // Two narrow values are added in fp32 anyway.
  const bool in_place = own.scalar_type() == at::kFloat || size_ == 2;
  const Tensor sum = in_place ? own : ops::empty(own.sizes(), at::kFloat);
  if (!sum.is_alias_of(all)) sum.copy_(local_shard(all));
  for (const Tensor& addend : received) sum.add_(as_type(addend, sum.scalar_type()));
  if (!in_place) own.copy_(sum);
}

Work Group::send(const Tensor& values, int64_t to) const {
  Work done;
  timed_wait("a send", values.device(), [&] { done = transport_->send(values, to); });
  done = watched(std::move(done), "a send", axis_, values.device());
  return [*this, done, device = values.device()] { timed_wait("a send", device, done); };
}

Work Group::recv(const Tensor& values, int64_t from) const {
  Work done;
  timed_wait("a receive", values.device(), [&] { done = transport_->recv(values, from); });
  done = watched(std::move(done), "a receive", axis_, values.device());
  return [*this, done, device = values.device()] { timed_wait("a receive", device, done); };
}

Work Group::all_to_all(const Tensor& in, const Tensor& out, const std::vector<int64_t>& in_counts,
                       const std::vector<int64_t>& out_counts) const {
  Work done;
  timed_wait("an all-to-all", in.device(),
             [&] { done = transport_->all_to_all(in, out, in_counts, out_counts); });
  done = watched(std::move(done), "an all-to-all", axis_, in.device());
  return [*this, done, device = in.device()] { timed_wait("an all-to-all", device, done); };
}

std::vector<std::string> Group::all_gather_padded(const std::string& bytes, int64_t size) const {
  const Tensor all = ops::zeros({size_ * size}, at::kByte);
  bytes.copy(static_cast<char*>(local_shard(all).data_ptr()), size);
  all_gather(all);
  std::vector<std::string> each;
  each.reserve(size_);
  for (int64_t rank = 0; rank < size_; ++rank)
    each.emplace_back(static_cast<const char*>(all.const_data_ptr()) + rank * size, size);
  return each;
}

std::vector<std::string> Group::all_gather_object(const std::string& purpose,
                                                  const std::string& bytes) const {
  if (is_single_rank()) return {bytes};
  const WaitScope waiting(purpose, cause_, at::kCPU);
  Envelope own{.size = std::ssize(bytes)};
  purpose.copy(own.purpose.data(), own.purpose.size() - 1);
  bytes.copy(own.start.data(), own.start.size());
  std::vector<Envelope> envelopes;
  for (const std::string& raw :
       all_gather_padded({reinterpret_cast<const char*>(&own), sizeof own}, sizeof own)) {
    Envelope& next = envelopes.emplace_back();
    raw.copy(reinterpret_cast<char*>(&next), sizeof next);
    next.purpose.back() = 0;
  }
  int64_t longest = 0;
  for (int64_t rank = 0; rank < size_; ++rank) {
    if (envelopes[rank].purpose != envelopes[0].purpose) {
      throw RunError(formatted(
          "The ranks are out of step: among those of {}, rank 0 is {}, but rank {} is {}. Have "
          "every rank make the same calls to the trainer and its model.",
          axis_, envelopes[0].purpose.data(), rank, envelopes[rank].purpose.data()));
    }
    longest = std::max(longest, envelopes[rank].size);
  }
  std::vector<std::string> each(size_);
  if (longest > std::ssize(own.start)) each = all_gather_padded(bytes, longest);
  for (int64_t rank = 0; rank < size_; ++rank) {
    if (each[rank].empty()) each[rank].assign(envelopes[rank].start.data(), own.start.size());
    each[rank].resize(envelopes[rank].size);
  }
  return each;
}

std::vector<double> Group::host_sum(const std::string& purpose,
                                    const std::vector<double>& values) const {
  std::vector<double> sums(values.size());
  for (const std::vector<double>& theirs : all_gather_object(purpose, values)) {
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += theirs.at(i);
  }
  return sums;
}

int64_t Group::host_max(const std::string& purpose, int64_t value) const {
  return std::ranges::max(all_gather_object(purpose, std::vector{value})).at(0);
}

std::vector<std::string> Group::run_on_all_ranks(const std::string& purpose,
                                                 const std::function<std::string()>& work) const {
  if (is_single_rank()) return {work()};
  constexpr char kDone = 'd';
  constexpr char kBadInput = 'i';
  constexpr char kFailed = 'f';
  std::string own;
  try {
    own = work();
    own += kDone;
  } catch (const InputError& error) {
    own = std::string(error.what()) += kBadInput;
  } catch (const std::exception& error) {
    own = std::string(error.what()) += kFailed;
  }
  std::vector<std::string> each = all_gather_object(purpose, own);
  for (int64_t rank = 0; rank < size_; ++rank) {
    const char fate = each[rank].back();
    each[rank].pop_back();
    if (fate == kDone) continue;
    const std::string text = rank == 0 ? each[0] : formatted("On rank {}: {}", rank, each[rank]);
    if (fate == kBadInput) throw InputError(text);
    throw RunError(text);
  }
  return each;
}

void Group::run_on_rank_zero(const std::string& purpose, const std::function<void()>& work) const {
  run_on_all_ranks(purpose, [&] {
    if (rank_ == 0) work();
    return std::string();
  });
}

}  // namespace burnish::comm
