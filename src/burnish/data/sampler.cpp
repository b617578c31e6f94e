#include "burnish/data/sampler.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/randperm.h>

#include <algorithm>
#include <numeric>

#include "burnish/core/error.h"

namespace burnish::data {
namespace {

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace

Sampler::Sampler(int64_t size, const SamplerOptions& options)
    : options_(options),
      size_(size),
      used_size_(options.drop_last ? size - size % options.batch_size : size) {
  require(used_size_ > 0,
          "dataloader_drop_last drops all {} sequences at a batch size of {}. Turn it off.", size,
          options.batch_size);
}

int64_t Sampler::steps_per_epoch() const {
  return divide_up(used_size_, options_.batch_size * options_.batches_per_step) * options_.repeats;
}

double Sampler::epochs_after(int64_t steps) const {
  const int64_t epochs = steps / steps_per_epoch();
  const int64_t batches = steps % steps_per_epoch() * options_.batches_per_step;
  return static_cast<double>(epochs) +
         static_cast<double>(batches) /
             static_cast<double>(divide_up(used_size_, options_.batch_size) * options_.repeats);
}

std::span<const int64_t> Sampler::indices(int64_t step) {
  if (const int64_t epoch = step / steps_per_epoch(); epoch != epoch_) {
    epoch_ = epoch;
    order_ = std::make_shared<store::MappedArray<int64_t>>(size_);
    if (options_.shuffle) {
      at::Tensor order = at::from_blob(order_->begin(), {size_}, at::kLong);
      at::randperm_out(order, size_, at::detail::createCPUGenerator(options_.seed + epoch));
    } else {
      std::iota(order_->begin(), order_->end(), 0);
    }
    order_->buffer().release();
  }
  const int64_t step_size = options_.batch_size * options_.batches_per_step;
  const int64_t first = step % steps_per_epoch() / options_.repeats * step_size;
  return std::span(*order_).subspan(first, std::min(step_size, used_size_ - first));
}

}  // namespace burnish::data
