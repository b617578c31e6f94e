#include <nlohmann/json.hpp>

#include "burnish/bindings/bindings.h"
#include "burnish/models/gguf.h"
#include "burnish/store/finite.h"
#include "burnish/weights/drift.h"
#include "burnish/weights/export.h"
#include "burnish/weights/merge.h"

namespace burnish::bindings {
namespace {

using models::StoredModel;
using py::literals::operator""_a;
using TokenRows = std::vector<generate::Tokens>;

weights::Progress interruptible(const weights::Progress& progress) {
  return [&progress](double done) {
    const py::gil_scoped_acquire acquire;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    progress(done);
  };
}

models::LoadOptions computing_in(const std::string& type, const std::string& device) {
  return {models::type_named(type), at::Device(device)};
}

std::map<std::string, store::Shape> shapes_of(const StoredModel& model) {
  std::map<std::string, store::Shape> shapes;
  for (const auto& [name, tensor] : model.weights()) shapes[name] = tensor.shape;
  return shapes;
}

/// `read(name, first, count)` gives rows of the tensor's last dimension.
StoredModel with_reader(const StoredModel& model,
                        const std::function<py::object(std::string, int64_t, int64_t)>& read) {
  store::StoredTensors all;
  for (const auto& [key, tensor] : model.weights()) {
    const auto decode = [read, name = key, width = tensor.shape.back()](int64_t first,
                                                                        int64_t count) {
      const py::gil_scoped_acquire acquire;
      const int64_t row = first / width;
      const Tensor rows = from_python(read(name, row, (first + count + width - 1) / width - row));
      return rows.flatten().narrow(0, first % width, count).clone();
    };
    all[key] = {tensor.file, "F32", tensor.shape, 0, decode};
  }
  return model.with_weights(std::move(all));
}

void bind_stored_model(py::module_& module) {
  py::class_<StoredModel>(module, "StoredModel")
      .def(py::init([](const store::Path& folder, const std::optional<store::Path>& adapter,
                       bool checks_base, bool as_quantized) {
             return StoredModel(folder, adapter.value_or(""), {checks_base, as_quantized});
           }),
           "folder"_a, "adapter"_a = py::none(), "checks_base"_a = true, "as_quantized"_a = true)
      .def_property_readonly("dtype",
                             [](const StoredModel& m) { return models::name_of(m.type()); })
      .def_property_readonly("vocab_size", [](const StoredModel& m) { return m.spec().vocab_size; })
      .def_property_readonly("notices", &StoredModel::notices)
      .def_property_readonly("files", &StoredModel::files)
      .def_property_readonly("rounding",
                             [](const StoredModel& m) {
                               const auto [bits, group, activations] = m.rounding();
                               return std::tuple(bits, group, activations);
                             })
      .def_property_readonly("shapes", shapes_of)
      .def(
          "read",
          [](const StoredModel& m, const std::string& name, int64_t first, int64_t count,
             const std::string& range) {
            const Tensor rows = m.weights().at(name).read_rows(first, count);
            store::storable(rows, models::type_named(range), name);
            return to_python(rows.to(at::kFloat));
          },
          "name"_a, "first"_a, "count"_a, "range"_a)
      .def("with_reader", with_reader, "read"_a)
      .def("without_adapter", &StoredModel::without_adapter)
      .def(
          "with_weights_of",
          [](const StoredModel& m, const StoredModel& other) {
            return weights::overlaid(m, other.weights());
          },
          "other"_a)
      .def(
          "with_weights_of",
          [](const StoredModel& m, models::Model& other) {
            return weights::overlaid(m, weights::weights_in_memory(other));
          },
          "other"_a, py::keep_alive<0, 2>());
}

void bind_gguf(py::module_& module) {
  using models::GgufLayout;
  using models::GgufTensor;
  py::class_<GgufTensor>(module, "GgufTensor")
      .def_readonly("name", &GgufTensor::name)
      .def_readonly("parts", &GgufTensor::parts)
      .def_readonly("paired_heads", &GgufTensor::paired_heads)
      .def_readonly("offset", &GgufTensor::offset)
      .def_readonly("is_exact", &GgufTensor::is_exact)
      .def_readonly("gives_logits", &GgufTensor::gives_logits);
  py::class_<GgufLayout>(module, "GgufLayout")
      .def(py::init<const StoredModel&>(), "model"_a)
      .def_readonly("architecture", &GgufLayout::architecture)
      .def_readonly("settings", &GgufLayout::settings)
      .def_readonly("rope_divisors", &GgufLayout::rope_divisors)
      .def_readonly("tensors", &GgufLayout::tensors)
      .def_readonly("notices", &GgufLayout::notices);
}

void bind_drift(py::module_& module) {
  using weights::ChangeSums;
  py::class_<ChangeSums>(module, "ChangeSums")
      .def_readonly("change", &ChangeSums::change)
      .def_readonly("error", &ChangeSums::error)
      .def_readonly("opposed", &ChangeSums::opposed);
  module.def(
      "compare_weights",
      [](const StoredModel& trained, const StoredModel& exported, const StoredModel* base) {
        const auto [error, change] = weights::compare_weights(trained, exported, base);
        return std::pair(error, change);
      },
      "trained"_a, "exported"_a, "base"_a, WithoutGil());
  module.def(
      "estimate_rounding",
      [](const StoredModel& base, const StoredModel& trained, const std::string& type,
         const models::Model* ranks_of) {
        const ChangeSums own = weights::estimate_rounding(base, trained, models::type_named(type));
        if (ranks_of == nullptr) return own;
        const comm::Group& world = ranks_of->decoder().mesh().world;
        return world.exchange("measuring the rounding", std::vector{own}).at(0).at(0);
      },
      "base"_a, "trained"_a, "dtype"_a, "ranks_of"_a = nullptr, WithoutGil());
  module.def(
      "is_distributed", [](const models::Model& model) { return !model.decoder().mesh().alone(); },
      "model"_a);
  py::class_<weights::Probe>(module, "Probe")
      .def(py::init([](const StoredModel& trained, const TokenRows& rows, const std::string& type,
                       const std::string& device, const StoredModel* base) {
             const py::gil_scoped_release release;
             return weights::Probe(trained, rows, computing_in(type, device), base);
           }),
           "trained"_a, "rows"_a, "dtype"_a, "device"_a, "base"_a)
      .def_property_readonly("base_kl_divergence", &weights::Probe::base_divergence)
      .def_property_readonly("perplexity", &weights::Probe::perplexity)
      .def(
          "compare",
          [](const weights::Probe& probe, const StoredModel& other) {
            const weights::OutputDrift drift = probe.compare(other);
            return std::map<std::string, double>{{"kl_divergence", drift.divergence},
                                                 {"top1_agreement", drift.same_best},
                                                 {"max_logit_difference", drift.largest_logit_gap},
                                                 {"perplexity", drift.perplexity},
                                                 {"change_lost", drift.change_lost}};
          },
          "other"_a, WithoutGil());
}

template <class Work>
store::Path write_result(const Work& work, weights::Destination& destination,
                         const store::Files& files, int64_t shard_bytes,
                         const weights::Progress& progress) {
  const py::gil_scoped_release release;
  return destination.write(work.contents(files, shard_bytes), interruptible(progress));
}

weights::Export plan_export(const StoredModel& model, const std::string& text) {
  const Fields fields = Fields::parse(text, "Options");
  weights::ExportOptions options{models::type_named(fields.get<std::string>("dtype"))};
  if (fields.has("code"))
    options.code =
        static_cast<weights::Scheme::Code>(fields.choice("code", {"int8", "int4", "fp8", "w8a8"}));
  if (fields.has("group_size")) options.group_size = fields.size("group_size");
  return {model, options};
}

}  // namespace

void bind_results(py::module_& module) {
  using weights::Destination;
  using weights::Export;
  using weights::Merge;
  module.def(
      "bytes_in",
      [](const std::string& option, const std::string& size) {
        return Fields(Json{{option, size}}, "Options").bytes(option);
      },
      "option"_a, "size"_a);
  bind_stored_model(module);
  bind_gguf(module);
  bind_drift(module);
  py::class_<Destination>(module, "Destination")
      .def(py::init<const store::Path&, const std::vector<store::Path>&, bool>(), "folder"_a,
           "inputs"_a, "overwrite"_a)
      .def("begin", &Destination::begin, "size"_a)
      .def("replaced", &Destination::replaced)
      .def("commit", &Destination::commit)
      .def("discard", &Destination::discard);
  py::class_<Merge>(module, "Merge")
      .def(py::init([](const std::string& recipe, const std::string& place, const Merge::Open& open,
                       uint64_t seed) {
             return std::make_unique<Merge>(Fields::parse(recipe, place), open, seed);
           }),
           "recipe_json"_a, "place"_a, "open"_a, "seed"_a)
      .def_property_readonly("lead", &Merge::lead)
      .def_property_readonly("notices", &Merge::notices)
      .def_property_readonly("warnings", &Merge::warnings)
      .def_property(
          "dtype", [](const Merge& m) { return models::name_of(m.type()); },
          [](Merge& m, const std::string& type) { m.set_type(models::type_named(type)); })
      .def(
          "estimate_rounding",
          [](const Merge& m, const std::string& type) {
            return m.estimate_rounding(models::type_named(type));
          },
          "dtype"_a, WithoutGil())
      .def("write", write_result<Merge>, "destination"_a, "files"_a, "shard_bytes"_a, "progress"_a);
  py::class_<Export>(module, "Export")
      .def(py::init(&plan_export), "model"_a, "options_json"_a)
      .def_property_readonly("group_size",
                             [](const Export& e) { return e.scheme() ? e.scheme()->group : 0; })
      .def(
          "calibrate",
          [](Export& e, const TokenRows& rows, const std::string& type, const std::string& device,
             const weights::Progress& progress) {
            const py::gil_scoped_release release;
            e.calibrate(rows, computing_in(type, device), interruptible(progress));
          },
          "rows"_a, "dtype"_a, "device"_a, "progress"_a)
      .def("write", write_result<Export>, "destination"_a, "files"_a, "shard_bytes"_a,
           "progress"_a);
}

}  // namespace burnish::bindings
