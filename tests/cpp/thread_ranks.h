#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <future>
#include <map>
#include <mutex>

#include "burnish/comm/mesh.h"

/// Runs the ranks of a job as threads of this process.
namespace burnish::testing {

class Mailbox {
 public:
  using Key = std::array<int64_t, 5>;  // group, its first member, from, to, sequence number

  void put(const Key& key, const Tensor& values) {
    const std::scoped_lock lock(mutex_);
    messages_[key] = values.clone();
    changed_.notify_all();
  }
  Tensor take(const Key& key) {
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, std::chrono::minutes(2), [&] { return messages_.contains(key); }))
      throw std::runtime_error("a rank is waiting for a message that was never sent");
    return messages_.extract(key).mapped();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<Key, Tensor> messages_;
};

/// Called on the sender's thread with each message, and the world rank that it goes to.
using OnSend = std::function<void(const Tensor& values, int64_t to)>;

/// On the CPU, comm::Group builds all-gather and reduce-scatter from sends and receives.
class ThreadTransport final : public comm::Transport {
 public:
  ThreadTransport(std::shared_ptr<Mailbox> mailbox, int64_t group, std::vector<int64_t> members,
                  int64_t world_rank, OnSend on_send)
      : mailbox_(std::move(mailbox)),
        group_(group),
        members_(std::move(members)),
        rank_(std::ranges::find(members_, world_rank) - members_.begin()),
        on_send_(std::move(on_send)) {}

  [[nodiscard]] int64_t rank() const override { return rank_; }
  [[nodiscard]] int64_t size() const override { return std::ssize(members_); }
  comm::Work send(const Tensor& values, int64_t to) override {
    if (on_send_) on_send_(values, members_[to]);
    mailbox_->put({group_, members_[0], rank_, to, sent_[to]++}, values);
    return [] {};
  }
  comm::Work recv(const Tensor& values, int64_t from) override {
    const Mailbox::Key key{group_, members_[0], from, rank_, received_[from]++};
    return [mailbox = mailbox_, key, values] { values.copy_(mailbox->take(key).view_as(values)); };
  }
  comm::Work all_reduce(const Tensor& values) override {
    for (int64_t to = 0; to < size(); ++to) send(values, to);
    const Tensor addend = values.clone();
    values.zero_();
    for (int64_t from = 0; from < size(); ++from) {
      recv(addend, from)();
      values.add_(addend);
    }
    return [] {};
  }
  comm::Work all_to_all(Tensor in, Tensor out, std::vector<int64_t> in_counts,
                        std::vector<int64_t> out_counts) override {
    const Tensors outgoing = out.split_with_sizes(out_counts);
    const Tensors incoming = in.split_with_sizes(in_counts);
    for (int64_t to = 0; to < size(); ++to) send(outgoing[to], to);
    for (int64_t from = 0; from < size(); ++from) recv(incoming[from], from)();
    return [] {};
  }
  comm::Work all_gather(Tensor /*all*/, Tensor /*local*/) override {
    throw std::logic_error("all_gather is only for accelerators");
  }
  comm::Work reduce_scatter(Tensor /*local*/, Tensor /*all*/) override {
    throw std::logic_error("reduce_scatter is only for accelerators");
  }
  std::unique_ptr<comm::KeyValueStore> connect_store() override { return nullptr; }

 private:
  std::shared_ptr<Mailbox> mailbox_;
  int64_t group_;
  std::vector<int64_t> members_;
  int64_t rank_;
  OnSend on_send_;
  std::map<int64_t, int64_t> sent_;
  std::map<int64_t, int64_t> received_;
};

/// Runs `work(mesh)` on every rank, and returns rank 0's result. `on_send` sees what rank 0 sends.
template <class Work>
auto on_thread_ranks(const comm::ParallelDims& dims, const Work& work, const OnSend& on_send = {}) {
  const auto mailbox = std::make_shared<Mailbox>();
  const auto run_rank = [&](int64_t rank) {
    int64_t group = 0;
    const auto connect = [&](const auto& groups) -> std::shared_ptr<comm::Transport> {
      ++group;
      for (const std::vector<int64_t>& members : groups) {
        if (std::ranges::count(members, rank) > 0)
          return std::make_shared<ThreadTransport>(mailbox, group, members, rank,
                                                   rank == 0 ? on_send : OnSend());
      }
      return nullptr;
    };
    return work(std::make_shared<const comm::Mesh>(dims, at::kCPU, connect));
  };
  std::vector<std::future<decltype(run_rank(0))>> ranks;
  ranks.reserve(dims.world_size);
  for (int64_t rank = 0; rank < dims.world_size; ++rank)
    ranks.push_back(std::async(std::launch::async, run_rank, rank));
  for (size_t rank = 1; rank < ranks.size(); ++rank) ranks[rank].get();
  return ranks[0].get();
}

}  // namespace burnish::testing
