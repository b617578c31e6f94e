#include "burnish/comm/group.h"

#include <array>

#include "burnish/comm/queued_transfer.h"
#include "burnish/comm/watchdog.h"
#include "burnish/core/error.h"

namespace burnish::comm {
namespace {

Tensor contiguous_as(const Tensor& values, at::ScalarType dtype) {
  if (values.scalar_type() == dtype && values.is_contiguous()) return values;
  return ops::empty(values.sizes(), values.options().dtype(dtype)).copy_(values);
}

/// Tracks an asynchronous transfer from its start, since on a GPU the host can block behind it
/// before it ever waits for it.
Work tracked(Work done, const char* what, const char* axis, at::Device device) {
  auto queued = QueuedTransfer::begin(formatted("{} ({})", what, axis), device);
  if (!queued) return done;
  return [done = std::move(done), queued = std::move(queued)] {
    done();
    queued->mark_end();
  };
}

/// The fixed-size first message of all_gather_object. A short payload fits in it, and needs no
/// second round.
struct Header {
  std::array<char, 56> purpose{};
  int64_t size = 0;
  std::array<char, 192> prefix{};
};

}  // namespace

Group::Group(std::shared_ptr<Transport> transport, const char* axis, WaitCause cause)
    : transport_(std::move(transport)),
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
  const std::string label = formatted("{} ({})", what, axis_);
  const WaitScope waiting(label, cause_, device);
  const auto queued = QueuedTransfer::begin(label, device);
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

void Group::all_reduce(const Tensor& values, std::optional<at::ScalarType> comm_dtype) const {
  if (is_single_rank() || values.numel() == 0) return;
  const Tensor sent = contiguous_as(values, comm_dtype.value_or(values.scalar_type()));
  timed_wait("an all-reduce", values.device(), [&] { transport_->all_reduce(sent)(); });
  if (!sent.is_same(values)) values.copy_(sent);
}

// Gloo's all-gather copies through a temporary buffer, and its reduce-scatter is a full all-reduce.
// On the CPU, pairwise sends and receives move each byte once instead.

void Group::all_gather(const Tensor& all) const {
  if (is_single_rank() || all.numel() == 0) return;
  timed_wait("an all-gather", all.device(), [&] {
    if (!all.is_cpu()) return transport_->all_gather(all, local_shard(all))();
    pairwise_send_recv([&](int64_t) { return local_shard(all); },
                       [&](int64_t from) { return shard_of(all, from); });
  });
}

void Group::reduce_scatter(const Tensor& local, const Tensor& all,
                           std::optional<at::ScalarType> comm_dtype) const {
  const at::ScalarType dtype = comm_dtype.value_or(all.scalar_type());
  if (is_single_rank() || all.numel() == 0) {
    if (!local.is_alias_of(all)) local.copy_(all);
    return;
  }
  const Tensor sent = contiguous_as(all, dtype);
  if (!all.is_cpu()) {
    const Tensor sum = local.scalar_type() == dtype ? local : local_shard(sent);
    timed_wait("a reduce-scatter", all.device(), [&] { transport_->reduce_scatter(sum, sent)(); });
    if (!sum.is_same(local)) local.copy_(sum);
    return;
  }
  Tensors received;
  timed_wait("a reduce-scatter", all.device(), [&] {
    pairwise_send_recv(
        [&](int64_t to) { return shard_of(sent, to); },
        [&](int64_t) { return received.emplace_back(ops::empty(local.sizes(), dtype)); });
  });
  // ATen adds two low-precision values in fp32 anyway.
  const bool in_place = local.scalar_type() == at::kFloat || size_ == 2;
  const Tensor sum = in_place ? local : ops::empty(local.sizes(), at::kFloat);
  if (!sum.is_alias_of(all)) sum.copy_(local_shard(all));
  for (const Tensor& addend : received) sum.add_(contiguous_as(addend, sum.scalar_type()));
  if (!in_place) local.copy_(sum);
}

Work Group::send(const Tensor& values, int64_t to) const {
  Work done;
  timed_wait("a send", values.device(), [&] { done = transport_->send(values, to); });
  done = tracked(std::move(done), "a send", axis_, values.device());
  return [*this, done, device = values.device()] { timed_wait("a send", device, done); };
}

Work Group::recv(const Tensor& values, int64_t from) const {
  Work done;
  timed_wait("a receive", values.device(), [&] { done = transport_->recv(values, from); });
  done = tracked(std::move(done), "a receive", axis_, values.device());
  return [*this, done, device = values.device()] { timed_wait("a receive", device, done); };
}

Work Group::all_to_all(const Tensor& in, const Tensor& out, const std::vector<int64_t>& in_counts,
                       const std::vector<int64_t>& out_counts) const {
  Work done;
  timed_wait("an all-to-all", in.device(),
             [&] { done = transport_->all_to_all(in, out, in_counts, out_counts); });
  done = tracked(std::move(done), "an all-to-all", axis_, in.device());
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
  Header local{.size = std::ssize(bytes)};
  purpose.copy(local.purpose.data(), local.purpose.size() - 1);
  bytes.copy(local.prefix.data(), local.prefix.size());
  std::vector<Header> headers;
  for (const std::string& raw :
       all_gather_padded({reinterpret_cast<const char*>(&local), sizeof local}, sizeof local)) {
    Header& next = headers.emplace_back();
    raw.copy(reinterpret_cast<char*>(&next), sizeof next);
    next.purpose.back() = 0;
  }
  int64_t longest = 0;
  for (int64_t rank = 0; rank < size_; ++rank) {
    if (headers[rank].purpose != headers[0].purpose) {
      throw RunError(formatted(
          "The ranks are out of step: among those of {}, rank 0 is {}, but rank {} is {}. Have "
          "every rank make the same calls to the trainer and its model.",
          axis_, headers[0].purpose.data(), rank, headers[rank].purpose.data()));
    }
    longest = std::max(longest, headers[rank].size);
  }
  std::vector<std::string> each(size_);
  if (longest > std::ssize(local.prefix)) each = all_gather_padded(bytes, longest);
  for (int64_t rank = 0; rank < size_; ++rank) {
    if (each[rank].empty()) each[rank].assign(headers[rank].prefix.data(), local.prefix.size());
    each[rank].resize(headers[rank].size);
  }
  return each;
}

std::vector<double> Group::host_sum(const std::string& purpose,
                                    const std::vector<double>& values) const {
  std::vector<double> sums(values.size());
  for (const std::vector<double>& other : all_gather_object(purpose, values)) {
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += other.at(i);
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
  std::string local;
  try {
    local = work();
    local += kDone;
  } catch (const InputError& error) {
    local = std::string(error.what()) += kBadInput;
  } catch (const std::exception& error) {
    local = std::string(error.what()) += kFailed;
  }
  std::vector<std::string> each = all_gather_object(purpose, local);
  for (int64_t rank = 0; rank < size_; ++rank) {
    const char status = each[rank].back();
    each[rank].pop_back();
    if (status == kDone) continue;
    const std::string text = rank == 0 ? each[0] : formatted("On rank {}: {}", rank, each[rank]);
    if (status == kBadInput) throw InputError(text);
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
