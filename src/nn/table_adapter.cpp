#include "burnish/nn/table_adapter.h"

#include <ATen/ops/cat.h>

#include "burnish/core/error.h"
#include "burnish/core/hash.h"
#include "burnish/ops/autograd.h"
#include "burnish/ops/device.h"

namespace burnish::nn {

std::string tokens_name(const std::string& module) {
  return in_adapter(module) + ".token_adapter.trainable_tokens_delta";
}

std::string table_half_name(const std::string& module, char half) {
  return formatted("{}.lora_embedding_{}", in_adapter(module), half);
}

TableAdapter::TableAdapter(Parameters& parameters, const std::string& module,
                           std::array<int64_t, 2> shape, TableSpec spec, bool is_head)
    : spec_(std::move(spec)), classes_(shape[0]), site_(Hash().add(in_adapter(module)).value32()) {
  FlatGroup& group = parameters.adapters;
  const int64_t width = shape[1];
  if (spec_.whole) {
    rows_ = group.add_table(in_adapter(module) + ".weight", classes_, width, Cut::kRows);
  } else if (!spec_.lora) {
    rows_ = group.add_table(tokens_name(module), std::ssize(spec_.tokens), width);
    for (const int64_t token : spec_.tokens) places_.emplace(token, places_.size());
  } else if (is_head) {
    across_ = group.add({{adapter_name(module, 'A'), width}}, spec_.lora->rank, true);
    rows_ = group.add({{adapter_name(module, 'B'), classes_, {}, {.pace = Traits::kQuick}}},
                      spec_.lora->rank);
  } else {
    const Traits traits{.pace = Traits::kEmbedding};
    rows_ =
        group.add({{table_half_name(module, 'A'), classes_, {}, traits}}, spec_.lora->rank, true);
    across_ = group.add({{table_half_name(module, 'B'), width, {}, traits}}, spec_.lora->rank);
  }
}

Tensor TableAdapter::looked_up(const Tensor& rows, const std::vector<int64_t>& tokens,
                               int64_t padding_row) const {
  if (spec_.whole) return rows;
  if (spec_.lora) {
    const Tensor narrow =
        ops::embedding(ops::to_tensor(tokens, rows.device()), *rows_, padding_row);
    return rows.add(ops::linear_in_fp32(narrow, {*across_}), spec_.lora->scale);
  }
  const auto place_of = [&](int64_t token) {
    return places_.contains(token) ? places_.at(token) : -1;
  };
  std::vector<int64_t> found(tokens.size());
  std::ranges::transform(tokens, found.begin(), place_of);
  const Tensor places = ops::to_tensor(found, rows.device());
  return ops::embedding(places.clamp_min(0), *rows_, place_of(padding_row))
      .where(places.ge(0).unsqueeze(1), rows);
}

Tensor TableAdapter::widened(const Tensor& hidden, const ops::Weight& table,
                             const Tensor& noise_keys) const {
  if (spec_.whole) return hidden;
  if (spec_.lora) {
    const ops::Weight down{across_->value.t(), across_->trains() ? across_->grad.t() : Tensor(),
                           across_->dither};
    const Tensor x = ops::dropout(hidden, {spec_.lora->dropout, noise_keys, site_});
    return at::cat({hidden, ops::linear(x, {down}) * spec_.lora->scale}, 1);
  }
  const Tensor before = table.value.index_select(0, ops::to_tensor(spec_.tokens, hidden.device()));
  return at::cat(
      {hidden, ops::linear(hidden, {{rows_->value - before, rows_->grad, rows_->dither}})}, 1);
}

ops::Weight TableAdapter::columns() const {
  if (spec_.tokens.empty()) return spec_.lora ? *rows_ : ops::Weight{};
  const Tensor ids = ops::to_tensor(spec_.tokens, rows_->value.device());
  return {
      ops::zeros({classes_, ids.numel()}, rows_->value.options()).scatter_(0, ids.unsqueeze(0), 1)};
}

void TableAdapter::fold(int64_t first, const Tensor& rows) const {
  if (spec_.whole) rows.copy_(rows_->value.narrow(0, first, rows.size(0)));
  if (spec_.lora)
    rows.add_(rows_->value.narrow(0, first, rows.size(0)).mm(across_->value.t()),
              spec_.lora->scale);
  for (auto own = places_.lower_bound(first); own != places_.lower_bound(first + rows.size(0));
       ++own)
    rows[own->first - first].copy_(rows_->value[own->second]);
}

}  // namespace burnish::nn
