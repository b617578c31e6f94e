#include "burnish/comm/transport.h"

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <utility>

namespace burnish::comm {
namespace {

class C10dStore final : public KeyValueStore {
 public:
  explicit C10dStore(c10::intrusive_ptr<c10d::Store> store) : store_(std::move(store)) {}

  void set(const std::string& key, const std::string& value) override { store_->set(key, value); }
  std::string set_if_absent(const std::string& key, const std::string& value) override {
    return store_->compareSet(key, std::string(), value);
  }
  std::optional<std::string> get(const std::string& key) override {
    return store_->check({key}) ? std::optional(store_->get_to_str(key)) : std::nullopt;
  }

 private:
  c10::intrusive_ptr<c10d::Store> store_;
};

class C10dTransport final : public Transport {
 public:
  explicit C10dTransport(const std::string& name) : group_(c10d::resolve_process_group(name)) {}

  [[nodiscard]] int64_t rank() const override { return group_->getRank(); }
  [[nodiscard]] int64_t size() const override { return group_->getSize(); }

  Work send(const Tensor& values, int64_t to) override {
    Tensors list{staged_input(values)};
    return as_work(backend(values)->send(list, static_cast<int>(to), 0), list[0], list[0]);
  }
  Work recv(const Tensor& values, int64_t from) override {
    Tensors list{staged_output(values)};
    return as_work(backend(values)->recv(list, static_cast<int>(from), 0), list[0], values);
  }
  Work all_reduce(const Tensor& values) override {
    Tensors list{staged_input(values)};
    return as_work(backend(values)->allreduce(list), list[0], values);
  }
  Work all_gather(Tensor all, Tensor local) override {
    Tensor in = staged_input(local);
    Tensor out = staged_output(all);
    return as_work(backend(all)->_allgather_base(out, in), out, all);
  }
  Work reduce_scatter(Tensor local, Tensor all) override {
    Tensor in = staged_input(all);
    Tensor out = staged_output(local);
    return as_work(backend(all)->_reduce_scatter_base(out, in), out, local);
  }
  Work all_to_all(Tensor received, Tensor sent, std::vector<int64_t> received_counts,
                  std::vector<int64_t> sent_counts) override {
    Tensor in = staged_input(sent);
    Tensor out = staged_output(received);
    return as_work(backend(sent)->alltoall_base(out, in, received_counts, sent_counts), out,
                   received);
  }
  std::unique_ptr<KeyValueStore> connect_store() override {
    return std::make_unique<C10dStore>(group_->getStore()->clone());
  }

 private:
  c10::intrusive_ptr<c10d::Backend> backend(const Tensor& values) {
    return group_->getBackend(values.device().type());
  }
  /// Gloo cannot send or receive a device's tensors, and has collectives only for CUDA's.
  bool needs_staging(const Tensor& values) {
    return !values.is_cpu() && backend(values)->getBackendName() == "gloo";
  }
  Tensor staged_input(const Tensor& values) {
    return needs_staging(values) ? values.cpu() : values;
  }
  Tensor staged_output(const Tensor& values) {
    return needs_staging(values) ? ops::empty(values.sizes(), values.scalar_type()) : values;
  }
  /// Keeps both tensors alive. The first wait copies a staged result to its destination.
  static Work as_work(c10::intrusive_ptr<c10d::Work> work, Tensor result, Tensor destination) {
    auto is_pending = std::make_shared<bool>(!result.is_same(destination));
    return [work = std::move(work), result = std::move(result),
            destination = std::move(destination), is_pending = std::move(is_pending)] {
      work->wait();
      if (std::exchange(*is_pending, false)) destination.tensor_data().copy_(result);
    };
  }

  c10::intrusive_ptr<c10d::ProcessGroup> group_;
};

}  // namespace

std::shared_ptr<Transport> Transport::open(const std::string& name) {
  return std::make_shared<C10dTransport>(name);
}

}  // namespace burnish::comm
