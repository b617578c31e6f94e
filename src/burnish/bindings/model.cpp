#include <nlohmann/json.hpp>

#include "burnish/models/model.h"

#include "burnish/bindings/bindings.h"
#include "burnish/generate/generate.h"
#include "burnish/generate/logits.h"
#include "burnish/models/family.h"
#include "burnish/models/io/load_transforms.h"
#include "burnish/models/io/weight_bindings.h"

namespace burnish::bindings {
namespace {

using generate::Tokens;
using models::Model;
using py::literals::operator""_a;

py::list families() {
  py::list all;
  for (const models::Family& family : models::families()) {
    all.append(py::dict("model_type"_a = family.model_type, "architecture"_a = family.architecture,
                        "summary"_a = family.summary, "also_reads"_a = family.aliases));
  }
  return all;
}

using GivenMesh = std::shared_ptr<comm::Mesh>;

comm::MeshPtr or_solo(const GivenMesh& mesh) { return mesh ? mesh : comm::Mesh::single_process(); }

using Text = std::optional<std::string>;

std::optional<ops::QuantFormat> format_in(const Text& text) {
  if (!text) return {};
  return models::parse_quant_format(Fields::parse(*text, "The quantisation"));
}

Text text_or_none(const std::optional<ops::QuantFormat>& format) {
  return format ? Text(models::to_json_string(*format)) : Text();
}

std::unique_ptr<Model> load(const store::Path& folder, const std::string& type,
                            const std::string& device, bool exact, bool classifier,
                            const GivenMesh& mesh, bool mtp, const Text& quantization,
                            const std::optional<store::Path>& adapter, bool checks_base) {
  const py::gil_scoped_release release;
  return std::make_unique<Model>(
      folder, models::LoadOptions{models::dtype_from_name(type), at::Device(device), exact,
                                  classifier, or_solo(mesh), mtp, format_in(quantization),
                                  adapter.value_or(""), checks_base});
}

std::unique_ptr<Model> random(const std::string& config, uint64_t seed, const std::string& type,
                              const std::string& device, bool exact, const GivenMesh& mesh,
                              bool mtp, const Text& quantization) {
  return Model::random(config, seed,
                       {models::dtype_from_name(type), at::Device(device), exact, false,
                        or_solo(mesh), mtp, format_in(quantization)});
}

py::object on_mesh(const py::object& self, const GivenMesh& mesh) {
  auto& model = self.cast<Model&>();
  if (model.decoder().shared_mesh() == or_solo(mesh)) return self;
  std::unique_ptr<Model> copy;
  {
    const py::gil_scoped_release release;
    copy = model.on_mesh(or_solo(mesh));
  }
  return py::cast(std::move(copy));
}

py::dict trainable_shapes(Model& model) {
  py::dict shapes;
  for (const nn::FlatBuffer* group : model.decoder().parameters().trainable()) {
    for (const nn::NamedTensor& tensor : group->full_tensors())
      shapes[tensor.name.c_str()] = py::tuple(py::cast(tensor.shape));
  }
  return shapes;
}

py::object vision_of(const nn::DecoderSpec& spec) {
  if (!spec.vision) return py::none();
  return py::dict("patch_size"_a = spec.vision->patch.patch_size,
                  "placeholders"_a = spec.vision->image_token_ids);
}

/// From a processor's tensors, each with its facts.
using GivenPictures = std::optional<std::vector<std::pair<data::ImageInfo, py::object>>>;

std::vector<data::Images> pictures_in(const Model& model, const std::vector<Tokens>& rows,
                                      const GivenPictures& given) {
  if (!given) return {};
  std::vector<data::ImageInfo> facts;
  Tensors pixels;
  for (const auto& [own, tensor] : *given) {
    facts.push_back(own);
    pixels.push_back(from_python(tensor));
  }
  return generate::match_images(model.decoder().spec(), rows, std::move(facts), std::move(pixels));
}

py::dict limits_of(const std::string& text) {
  const Fields config = models::language_config(Fields::parse(text, "The model's config"));
  const nn::DecoderSpec spec = models::spec_from_config(config);
  return py::dict("vocab_size"_a = spec.vocab_size, "max_positions"_a = spec.learned_positions,
                  "tied_head"_a = spec.tie_word_embeddings,
                  "has_router_bias"_a = spec.has_router_bias(),
                  "most_unpicked"_a = spec.max_dense_length(), "vision"_a = vision_of(spec),
                  "fields"_a = config.accessed_keys());
}

py::object logits(const Model& model, const std::vector<Tokens>& rows, const GivenPictures& given) {
  const auto pictures = pictures_in(model, rows, given);
  Tensor result;
  {
    const py::gil_scoped_release release;
    result = generate::all_logits(model.decoder(), rows, pictures);
  }
  return to_python(result);
}

py::dict state_dict(Model& model) {
  py::dict state;
  for (const models::WeightBinding& binding : models::bind_all(model.decoder().parameters())) {
    const Tensor values = binding.read().clone(at::MemoryFormat::Contiguous);
    // Other stages of a pipeline read zeros.
    if (binding.quantized != nullptr) model.decoder().mesh().pipeline.all_reduce(values);
    state[binding.name.c_str()] = to_python(values.view(binding.file_shape()));
  }
  return state;
}

std::vector<Tokens> generate_tokens(const Model& model, const std::vector<Tokens>& prompts,
                                    const std::string& options_json,
                                    const generate::OnToken& on_token, const GivenPictures& given,
                                    int64_t copies) {
  auto options = generate::GenerateOptions::from_json(options_json);
  std::vector<Tokens> rows;
  for (const Tokens& prompt : prompts) rows.insert(rows.end(), copies, prompt);
  for (const data::Images& own : pictures_in(model, prompts, given))
    options.images.insert(options.images.end(), copies, own);
  const py::gil_scoped_release release;
  const auto interruptible = [&](int64_t row, int32_t token) {
    const py::gil_scoped_acquire acquire;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    return !on_token || on_token(row, token);
  };
  return generate::generate(model.decoder(), rows, options, interruptible);
}

}  // namespace

void bind_model(py::module_& module) {
  module.def("families", families);
  module.def("check_model_folder", Model::check_folder, "folder"_a, WithoutGil());
  module.def(
      "language_config",
      [](const std::string& text) {
        return models::language_config(Fields::parse(text, "The model's config")).json().dump();
      },
      "config_json"_a);
  module.def("model_info", limits_of, "config_json"_a);
  module.def(
      "adapter_quantization",
      [](const store::Path& adapter) {
        return text_or_none(models::adapter_quantization(adapter));
      },
      "adapter"_a);
  py::class_<Model>(module, "Model")
      .def(py::init(&load), "folder"_a, "dtype"_a = "float32", "device"_a = "cpu",
           "exact"_a = false, "classifier"_a = false, "mesh"_a = py::none(), "mtp"_a = false,
           "quantization"_a = py::none(), "adapter"_a = py::none(), "check_base"_a = true)
      .def_static("random", random, "config_json"_a, "seed"_a, "dtype"_a = "float32",
                  "device"_a = "cpu", "exact"_a = false, "mesh"_a = py::none(), "mtp"_a = false,
                  "quantization"_a = py::none(), WithoutGil())
      .def_static(
          "meta",
          [](const std::string& config, bool classifier, bool mtp, const Text& quantization) {
            return Model::meta(
                config,
                {.classifier = classifier, .mtp = mtp, .quantization = format_in(quantization)});
          },
          "config_json"_a, "classifier"_a = false, "mtp"_a = false, "quantization"_a = py::none())
      .def("add_meta_adapter", &Model::add_meta_adapter, "config_json"_a)
      .def("trainable_shapes", trainable_shapes)
      .def("on_mesh", on_mesh, "mesh"_a)
      .def_property_readonly("config_json", &Model::config_json)
      .def_property_readonly("dtype",
                             [](const Model& m) { return models::dtype_name(m.decoder().dtype()); })
      .def_property_readonly("device", [](const Model& m) { return m.decoder().device().str(); })
      .def_property_readonly("vocab_size",
                             [](const Model& m) { return m.decoder().spec().vocab_size; })
      .def_property_readonly("max_positions",
                             [](const Model& m) { return m.decoder().spec().learned_positions; })
      .def_property_readonly("has_adapter", &Model::has_adapter)
      .def_property_readonly("notices", &Model::notices)
      .def("num_parameters", &Model::num_parameters, "trainable_only"_a = false)
      .def(
          "set_dtype",
          [](Model& m, const std::string& type) { m.set_dtype(models::dtype_from_name(type)); },
          "dtype"_a, WithoutGil())
      .def("with_vocab_size", &Model::with_vocab_size, "size"_a, "seed"_a, "exact"_a = true,
           WithoutGil())
      .def("add_adapter", &Model::add_adapter, "config_json"_a, "seed"_a,
           "new_tokens"_a = std::vector<int64_t>(), WithoutGil())
      .def("load_adapter", &Model::load_adapter, "folder"_a, "check_base"_a = true, WithoutGil())
      .def("set_base", &Model::set_base, "folder"_a, WithoutGil())
      .def("set_token_ids", &Model::set_token_ids, "key"_a, "ids"_a)
      .def_property_readonly(
          "quantization",
          [](const Model& m) { return text_or_none(m.decoder().parameters().quant_format); })
      .def(
          "set_fake_quant",
          [](Model& m, int64_t bits, int64_t group, bool activations) {
            m.set_fake_quant({bits, group, activations});
          },
          "bits"_a, "group"_a, "activations"_a)
      .def(
          "freeze",
          [](Model& m, bool tower, bool projector, bool language) {
            m.freeze({tower, projector, language});
          },
          "tower"_a, "projector"_a, "language"_a)
      .def("logits", logits, "rows"_a, "pictures"_a = py::none())
      .def(
          "scores",
          [](const Model& m, const std::vector<Tokens>& rows) {
            return generate::classifier_scores(m.decoder(), rows, m.pad_token_id());
          },
          "rows"_a, WithoutGil())
      .def("state_dict", state_dict)
      .def("is_token_trainable", &Model::is_token_trainable, "id"_a)
      .def(
          "untrained_tokens",
          [](const Model& m, const std::vector<int64_t>& ids) { return m.untrained_tokens(ids); },
          "ids"_a, WithoutGil())
      .def(
          "save",
          [](Model& m, const store::Path& folder, const std::string& type,
             const store::Files& files, int64_t shard_bytes) {
            m.save(folder, models::dtype_from_name(type), files, shard_bytes);
          },
          "folder"_a, "dtype"_a = "float32", "files"_a = store::Files{},
          "shard_bytes"_a = store::kShardBytes, WithoutGil())
      .def("generate", generate_tokens, "prompts"_a, "options_json"_a, "on_token"_a = py::none(),
           "pictures"_a = py::none(), "copies"_a = 1);
}

}  // namespace burnish::bindings
