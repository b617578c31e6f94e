#include "burnish/optim/moment_buffer.h"

#include "burnish/core/error.h"
#include "burnish/ops/optim/quantized_moment.h"
#include "burnish/ops/runtime/device.h"

namespace burnish::optim {

using ops::kMomentBlock;

OffloadBuffer::OffloadBuffer(int64_t size, const at::TensorOptions& options, const Offload& offload)
    : options_(options) {
  const at::ScalarType dtype = options.dtype().toScalarType();
  if (offload.target == Offload::kDisk) {
    const auto bytes = size * static_cast<int64_t>(c10::elementSize(dtype));
    file_ = std::make_shared<store::ScratchFile>(offload.folder, bytes);
  } else if (offload.target == Offload::kNone) {
    memory_ = ops::zeros({size}, options);
  } else {
    memory_ = ops::is_gpu(options.device())
                  ? ops::empty_pinned({size}, dtype, options.device()).zero_()
                  : ops::zeros({size}, dtype);
  }
}

Tensor OffloadBuffer::read(int64_t first, int64_t count, bool skip_upload) const {
  const Tensor stored =
      file_ ? ops::empty({count}, options_.device(at::kCPU)) : memory_.narrow(0, first, count);
  if (file_) file_->read(first * stored.element_size(), stored.data_ptr(), stored.nbytes());
  const bool non_blocking = !file_ && ops::is_gpu(options_.device());
  return skip_upload ? stored : stored.to(options_.device(), stored.scalar_type(), non_blocking);
}

Tensor OffloadBuffer::staging(int64_t first, int64_t count) const {
  return !file_ && memory_.device() == options_.device() ? memory_.narrow(0, first, count)
                                                         : ops::empty({count}, options_);
}

void OffloadBuffer::write(int64_t first, const Tensor& values) const {
  if (file_) {
    const Tensor host = values.cpu().contiguous();
    return file_->write(first * host.element_size(), host.const_data_ptr(), host.nbytes());
  }
  if (values.is_alias_of(memory_)) return;
  // A GPU's copies run in stream order, so the next `read` sees this one.
  memory_.narrow(0, first, values.numel()).copy_(values, ops::is_gpu(values.device()));
}

MomentBuffer::MomentBuffer(int64_t size, Format format, at::Device device, const Offload& offload)
    : format_(format),
      values_(size, at::TensorOptions(device).dtype(format == kFp32 ? at::kFloat : at::kByte),
              offload) {
  if (format != kFp32)
    scales_.emplace(size / kMomentBlock, at::TensorOptions(device).dtype(at::kFloat), offload);
}

int64_t MomentBuffer::bytes(int64_t size, Format format) {
  return format == kFp32 ? 4 * size : size + 4 * (size / kMomentBlock);
}

Tensor MomentBuffer::read(int64_t first, int64_t count, bool skip_upload) const {
  if (!scales_) return values_.read(first, count, skip_upload);
  const int64_t block = first / kMomentBlock;
  const int64_t blocks = (first + count + kMomentBlock - 1) / kMomentBlock - block;
  return ops::dequantize_moment(
             {values_.read(block * kMomentBlock, blocks * kMomentBlock, skip_upload),
              scales_->read(block, blocks, skip_upload), format_ == kQuantizedSquares})
      .narrow(0, first % kMomentBlock, count);
}

void MomentBuffer::write(int64_t first, const Tensor& values, uint32_t seed) const {
  if (!scales_) return values_.write(first, values);
  expect(first % kMomentBlock == 0, "MomentBuffer: {} is not the start of a block", first);
  const ops::QuantizedMoment quantized{
      values_.staging(first, values.numel()),
      scales_->staging(first / kMomentBlock, values.numel() / kMomentBlock),
      format_ == kQuantizedSquares};
  ops::quantize_moment(quantized, values.to(quantized.data.device()), seed);
  values_.write(first, quantized.data);
  scales_->write(first / kMomentBlock, quantized.scales);
}

}  // namespace burnish::optim
