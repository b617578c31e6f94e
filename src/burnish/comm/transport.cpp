#include "burnish/comm/transport.h"

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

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
    Tensors list{values};
    return as_work(backend(values)->send(list, static_cast<int>(to), 0), values);
  }
  Work recv(const Tensor& values, int64_t from) override {
    Tensors list{values};
    return as_work(backend(values)->recv(list, static_cast<int>(from), 0), values);
  }
  Work all_reduce(const Tensor& values) override {
    Tensors list{values};
    return as_work(backend(values)->allreduce(list), values);
  }
  Work all_gather(Tensor all, Tensor local) override {
    return as_work(backend(all)->_allgather_base(all, local), all);
  }
  Work reduce_scatter(Tensor local, Tensor all) override {
    return as_work(backend(all)->_reduce_scatter_base(local, all), all);
  }
  Work all_to_all(Tensor in, Tensor out, std::vector<int64_t> in_counts,
                  std::vector<int64_t> out_counts) override {
    return as_work(backend(in)->alltoall_base(in, out, in_counts, out_counts), out);
  }
  std::unique_ptr<KeyValueStore> connect_store() override {
    return std::make_unique<C10dStore>(group_->getStore()->clone());
  }

 private:
  c10::intrusive_ptr<c10d::Backend> backend(const Tensor& values) {
    return group_->getBackend(values.device().type());
  }
  static Work as_work(c10::intrusive_ptr<c10d::Work> work, Tensor keep_alive) {
    return [work = std::move(work), keep_alive = std::move(keep_alive)] { work->wait(); };
  }

  c10::intrusive_ptr<c10d::ProcessGroup> group_;
};

}  // namespace

std::shared_ptr<Transport> Transport::open(const std::string& name) {
  return std::make_shared<C10dTransport>(name);
}

}  // namespace burnish::comm
