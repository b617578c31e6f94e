#include "burnish/comm/group.h"

#include <array>

#include "burnish/comm/queued_transfer.h"
#include "burnish/comm/watch.h"
#include "burnish/core/error.h"

namespace burnish::comm {
namespace {

Tensor as_type(const Tensor& values, at::ScalarType type) {
  if (values.scalar_type() == type && values.is_contiguous()) return values;
  return ops::empty(values.sizes(), values.options().dtype(type)).copy_(values);
}

/// A GPU's host can block behind a transfer before it has come to wait for it.
Completion watched(Completion done, const char* what, const char* axis, at::Device device) {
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

Group::Group(std::shared_ptr<Link> link, const char* axis, Cause cause)
    : link_(std::move(link)),
      axis_(axis),
      cause_(cause),
      rank_(link_->rank()),
      size_(link_->size()) {}

Tensor Group::part(const Tensor& all, int64_t rank) const {
  if (alone() || !all.defined()) return all;
  expect(all.size(0) % size_ == 0, "Group: {} rows do not divide over {} ranks", all.size(0),
         size_);
  return all.narrow(0, all.size(0) / size_ * rank, all.size(0) / size_);
}

void Group::wait_in(const std::string& what, at::Device device,
                    const std::function<void()>& work) const {
  const std::string place = formatted("{} ({})", what, axis_);
  const Waiting waiting(place, cause_, device);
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
    throw RunError(Watch::explain(formatted("Communication between the ranks failed in {}: {}",
                                            what, text.substr(0, text.find('\n')))));
  }
}

void Group::swap(const std::function<Tensor(int64_t)>& out,
                 const std::function<Tensor(int64_t)>& in) const {
  std::vector<Completion> pending;
  for (int64_t step = 1; step < size_; ++step) {
    const int64_t from = (rank_ + size_ - step) % size_;
    const int64_t to = (rank_ + step) % size_;
    pending.push_back(link_->receive(in(from), from));
    pending.push_back(link_->send(out(to), to));
  }
  for (const Completion& done : pending) done();
}

void Group::all_reduce(const Tensor& values, std::optional<at::ScalarType> wire) const {
  if (alone() || values.numel() == 0) return;
  const Tensor sent = as_type(values, wire.value_or(values.scalar_type()));
  wait_in("an all-reduce", values.device(), [&] { link_->all_reduce(sent)(); });
  if (!sent.is_same(values)) values.copy_(sent);
}

// Gloo's own all-gather copies through a new buffer, and its reduce-scatter is a whole all-reduce.
// Pairs of sends and receives move each byte once.

void Group::all_gather(const Tensor& all) const {
  if (alone() || all.numel() == 0) return;
  wait_in("an all-gather", all.device(), [&] {
    if (!all.is_cpu()) return link_->all_gather(all, part_of(all))();
    swap([&](int64_t) { return part_of(all); }, [&](int64_t from) { return part(all, from); });
  });
}

void Group::reduce_scatter(const Tensor& own, const Tensor& all,
                           std::optional<at::ScalarType> wire) const {
  const at::ScalarType type = wire.value_or(all.scalar_type());
  if (alone() || all.numel() == 0) {
    if (!own.is_alias_of(all)) own.copy_(all);
    return;
  }
  const Tensor sent = as_type(all, type);
  if (!all.is_cpu()) {
    const Tensor sum = own.scalar_type() == type ? own : part_of(sent);
    wait_in("a reduce-scatter", all.device(), [&] { link_->reduce_scatter(sum, sent)(); });
    if (!sum.is_same(own)) own.copy_(sum);
    return;
  }
  Tensors received;
  wait_in("a reduce-scatter", all.device(), [&] {
    swap([&](int64_t to) { return part(sent, to); },
         [&](int64_t) { return received.emplace_back(ops::empty(own.sizes(), type)); });
  });
  // Two narrow values are added in fp32 anyway.
  const bool in_place = own.scalar_type() == at::kFloat || size_ == 2;
  const Tensor sum = in_place ? own : ops::empty(own.sizes(), at::kFloat);
  if (!sum.is_alias_of(all)) sum.copy_(part_of(all));
  for (const Tensor& addend : received) sum.add_(as_type(addend, sum.scalar_type()));
  if (!in_place) own.copy_(sum);
}

Completion Group::send(const Tensor& values, int64_t to) const {
  Completion done;
  wait_in("a send", values.device(), [&] { done = link_->send(values, to); });
  done = watched(std::move(done), "a send", axis_, values.device());
  return [*this, done, device = values.device()] { wait_in("a send", device, done); };
}

Completion Group::receive(const Tensor& values, int64_t from) const {
  Completion done;
  wait_in("a receive", values.device(), [&] { done = link_->receive(values, from); });
  done = watched(std::move(done), "a receive", axis_, values.device());
  return [*this, done, device = values.device()] { wait_in("a receive", device, done); };
}

Completion Group::all_to_all(const Tensor& in, const Tensor& out,
                             const std::vector<int64_t>& in_counts,
                             const std::vector<int64_t>& out_counts) const {
  Completion done;
  wait_in("an all-to-all", in.device(),
          [&] { done = link_->all_to_all(in, out, in_counts, out_counts); });
  done = watched(std::move(done), "an all-to-all", axis_, in.device());
  return [*this, done, device = in.device()] { wait_in("an all-to-all", device, done); };
}

std::vector<std::string> Group::exchange_padded(const std::string& bytes, int64_t size) const {
  const Tensor all = ops::zeros({size_ * size}, at::kByte);
  bytes.copy(static_cast<char*>(part_of(all).data_ptr()), size);
  all_gather(all);
  std::vector<std::string> each;
  each.reserve(size_);
  for (int64_t rank = 0; rank < size_; ++rank)
    each.emplace_back(static_cast<const char*>(all.const_data_ptr()) + rank * size, size);
  return each;
}

std::vector<std::string> Group::exchange(const std::string& purpose,
                                         const std::string& bytes) const {
  if (alone()) return {bytes};
  const Waiting waiting(purpose, cause_, at::kCPU);
  Envelope own{.size = std::ssize(bytes)};
  purpose.copy(own.purpose.data(), own.purpose.size() - 1);
  bytes.copy(own.start.data(), own.start.size());
  std::vector<Envelope> envelopes;
  for (const std::string& raw :
       exchange_padded({reinterpret_cast<const char*>(&own), sizeof own}, sizeof own)) {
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
  if (longest > std::ssize(own.start)) each = exchange_padded(bytes, longest);
  for (int64_t rank = 0; rank < size_; ++rank) {
    if (each[rank].empty()) each[rank].assign(envelopes[rank].start.data(), own.start.size());
    each[rank].resize(envelopes[rank].size);
  }
  return each;
}

std::vector<double> Group::sum(const std::string& purpose,
                               const std::vector<double>& values) const {
  std::vector<double> sums(values.size());
  for (const std::vector<double>& theirs : exchange(purpose, values)) {
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += theirs.at(i);
  }
  return sums;
}

int64_t Group::most(const std::string& purpose, int64_t value) const {
  return std::ranges::max(exchange(purpose, std::vector{value})).at(0);
}

std::vector<std::string> Group::together(const std::string& purpose,
                                         const std::function<std::string()>& work) const {
  if (alone()) return {work()};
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
  std::vector<std::string> each = exchange(purpose, own);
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

void Group::on_first(const std::string& purpose, const std::function<void()>& work) const {
  together(purpose, [&] {
    if (rank_ == 0) work();
    return std::string();
  });
}

}  // namespace burnish::comm
