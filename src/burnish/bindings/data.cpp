#include <pybind11/numpy.h>

#include <nlohmann/json.hpp>

#include "burnish/bindings/bindings.h"
#include "burnish/data/prompt_dataset.h"
#include "burnish/data/token_file.h"

namespace burnish::bindings {
namespace {

using data::Corpus;
using data::Dataset;
using data::PromptDataset;
using py::literals::operator""_a;
using Files = std::vector<std::pair<std::string, int64_t>>;
using MaybeGallery = std::shared_ptr<data::ImageStore>;
using Name = std::function<std::string(int64_t)>;

template <class T>
std::vector<T> to_vector(const py::handle& object) {
  if (py::isinstance<py::array_t<T>>(object)) {
    const auto array = py::array_t<T, py::array::c_style>::ensure(object);
    return {array.data(), array.data() + array.size()};
  }
  const Tensor tensor = from_python(object).cpu().contiguous();
  return {tensor.const_data_ptr<T>(), tensor.const_data_ptr<T>() + tensor.numel()};
}

MaybeGallery or_empty(const MaybeGallery& gallery) {
  return gallery ? gallery : std::make_shared<data::ImageStore>();
}

data::Examples to_examples(const py::object& tokens, const py::object& labels,
                           const py::object& offsets, const py::object& places,
                           const MaybeGallery& gallery, const std::string& place_prefix = "") {
  return {to_vector<int32_t>(tokens),  to_vector<int32_t>(labels),
          to_vector<int64_t>(offsets), place_prefix,
          to_vector<int64_t>(places),  or_empty(gallery)};
}

Dataset make_dataset(const py::object& tokens, const py::object& labels, const py::object& offsets,
                     const py::object& places, const std::string& place_prefix,
                     const std::string& options, const MaybeGallery& gallery) {
  return Dataset(to_examples(tokens, labels, offsets, places, gallery, place_prefix),
                 data::DatasetOptions::from_json(options));
}

PromptDataset make_prompts(const py::object& tokens, const py::object& offsets, int64_t answers,
                           const std::vector<bool>& desirable, const py::object& places,
                           const std::string& place_prefix, int64_t max_length, const Files& files,
                           const MaybeGallery& gallery) {
  return PromptDataset({to_vector<int32_t>(tokens), to_vector<int64_t>(offsets), answers, desirable,
                        place_prefix, to_vector<int64_t>(places), files, or_empty(gallery)},
                       max_length);
}

data::Subset portion_of(const std::string& text) {
  return data::Subset::from_fields(Fields::parse(text, "A source"));
}

/// `shuffle` must outlive the result.
data::MixOptions mixing_of(const std::string& text, const py::object& shuffle) {
  auto options = data::MixOptions::from_fields(Fields::parse(text, "Options"));
  if (shuffle.is_none()) return options;
  options.shuffle = [&shuffle](std::span<int64_t> items) {
    const py::gil_scoped_acquire acquire;
    shuffle(py::array_t<int64_t>(std::ssize(items), items.data(), py::none()));
  };
  return options;
}

Dataset mixed_dataset(const std::vector<std::pair<std::shared_ptr<Corpus>, std::string>>& given,
                      const std::string& mixing, const std::string& options,
                      const std::optional<store::Path>& cache, const py::object& shuffle) {
  std::vector<data::Source> sources;
  sources.reserve(given.size());
  for (const auto& [corpus, portion] : given) sources.push_back({corpus, portion_of(portion)});
  const data::MixOptions how = mixing_of(mixing, shuffle);
  const py::gil_scoped_release release;
  return {sources, how, data::DatasetOptions::from_json(options), cache.value_or("")};
}

std::vector<std::pair<size_t, int64_t>> mix(
    const std::vector<std::pair<int64_t, std::string>>& given, const std::string& mixing) {
  std::vector<data::MixSource> sources;
  sources.reserve(given.size());
  for (const auto& [size, portion] : given) sources.push_back({size, portion_of(portion)});
  std::vector<std::pair<size_t, int64_t>> picks;
  for (const data::ExampleRef pick : data::mix(sources, mixing_of(mixing, py::none())))
    picks.emplace_back(pick.source(), pick.example());
  return picks;
}

/// A path need not be valid UTF-8.
py::object text_of(const std::string& bytes) {
  return py::bytes(bytes).attr("decode")("utf-8", "replace");
}

py::dict dict_of(const data::Occurrences& finding, const Name& name, const Name& name_other) {
  py::dict dict("count"_a = finding.count);
  if (finding.count > 0) dict["first"] = text_of(name(finding.first));
  if (finding.duplicate_of != -1) dict["same_as"] = text_of(name_other(finding.duplicate_of));
  return dict;
}

py::dict dict_of(const data::DatasetSummary& summary, int64_t rows) {
  py::list dropped;
  for (const std::string& place : summary.first_dropped) dropped.append(text_of(place));
  return py::dict("examples"_a = summary.examples, "rows"_a = rows,
                  "dropped_rows"_a = summary.dropped, "truncated_rows"_a = summary.truncated,
                  "tokens"_a = summary.tokens, "supervised_tokens"_a = summary.targets,
                  "longest"_a = summary.longest, "dropped"_a = dropped);
}

py::dict dict_of(const data::DatasetStatistics& survey, const Name& name) {
  return py::dict("lengths"_a = survey.lengths(), "median"_a = survey.quantile(0.5),
                  "p99"_a = survey.quantile(0.99),
                  "duplicates"_a = dict_of(survey.duplicates(), name, name));
}

py::dict overlap(const data::DatasetStatistics& survey, const Name& name,
                 const data::DatasetStatistics& other, const Name& name_other) {
  return py::dict("rows"_a = dict_of(survey.shared_examples(other), name, name_other),
                  "prompts"_a = dict_of(survey.shared_prompts(other), name, name_other));
}

Name names_of(const Dataset& data) {
  return [&data](int64_t row) { return data.location_of(row); };
}

Name names_of(const PromptDataset& data) {
  return [&data](int64_t place) { return data.format_location(place); };
}

py::dict survey_of(const Dataset& data) {
  const data::PackedIndex& layout = data.packed_index();
  const Name name = names_of(data);
  py::dict dict = dict_of(layout.statistics, name);
  dict["truncated"] = dict_of(layout.truncated, name, name);
  dict["unstopped"] = dict_of(layout.missing_stop, name, name);
  dict["most_id"] = layout.max_id;
  py::list sources;
  for (const auto& [examples, tokens, targets] : layout.sources)
    sources.append(
        py::dict("rows"_a = examples, "tokens"_a = tokens, "supervised_tokens"_a = targets));
  dict["sources"] = sources;
  return dict;
}

py::list first_documents(const Dataset& data, int64_t count) {
  py::list all;
  for (int64_t index = 0; index < std::min(count, data.documents().size()); ++index) {
    const auto [tokens, labels] = data.read(index);
    all.append(py::dict("place"_a = text_of(data.location(index)), "input_ids"_a = tokens,
                        "labels"_a = labels));
    py::list pictures;
    for (const data::Image& picture : data.images(index)) {
      pictures.append(py::dict("first_token"_a = picture.first, "tokens"_a = picture.length,
                               "frames"_a = picture.frames, "width"_a = picture.width,
                               "height"_a = picture.height));
    }
    if (!pictures.empty()) all[index]["pictures"] = pictures;
  }
  return all;
}

/// And their tokens.
std::pair<int64_t, int64_t> count_pictures(const Dataset& data) {
  std::pair<int64_t, int64_t> counts;
  data.for_each_with_images([&](int64_t document) {
    for (const data::Image& picture : data.images(document)) {
      ++counts.first;
      counts.second += picture.length;
    }
  });
  return counts;
}

std::vector<int64_t> row_lengths(const Dataset& data) {
  std::vector<int64_t> lengths;
  for (const auto row : data.sequences()) {
    lengths.push_back(0);
    for (const int64_t document : row) lengths.back() += data.documents().at(document).length;
  }
  return lengths;
}

}  // namespace

void bind_data(py::module_& module) {
  py::class_<Corpus, std::shared_ptr<Corpus>>(module, "Corpus")
      .def_static("open", data::open_tokens, "path"_a, WithoutGil())
      .def_static("open_megatron", data::open_megatron, "prefix"_a, WithoutGil())
      .def("__len__", &Corpus::size)
      .def_property_readonly("tokens", &Corpus::tokens)
      .def_property_readonly("image_store", &Corpus::image_store)
      .def_property_readonly("metadata_json", &Corpus::metadata);
  py::class_<data::TokenWriter>(module, "TokenWriter")
      .def(py::init<const store::Path&, bool>(), "path"_a, "narrow"_a)
      .def(
          "append",
          [](data::TokenWriter& writer, const py::object& tokens, const py::object& labels,
             const py::object& offsets, const py::object& places, const MaybeGallery& gallery) {
            writer.append(to_examples(tokens, labels, offsets, places, gallery));
          },
          "tokens"_a, "labels"_a, "offsets"_a, "places"_a, "image_store"_a = py::none())
      .def(
          "commit",
          [](data::TokenWriter& writer, const std::string& prefix, const Files& files,
             const std::string& about) { writer.commit({prefix, files}, about); },
          "place_prefix"_a, "files"_a, "metadata_json"_a, WithoutGil());
  py::class_<Dataset>(module, "Dataset")
      .def(py::init(&make_dataset), "tokens"_a, "labels"_a, "offsets"_a, "places"_a,
           "place_prefix"_a, "options_json"_a = "{}", "image_store"_a = py::none())
      .def_static("mixed", mixed_dataset, "sources"_a, "mixing_json"_a, "options_json"_a,
                  "cache"_a = py::none(), "shuffle"_a = py::none())
      .def_property_readonly(
          "summary",
          [](const Dataset& data) { return dict_of(data.summary(), data.sequences().size()); })
      .def_property_readonly("statistics", survey_of)
      .def_property_readonly(
          "fingerprint",
          [](const Dataset& data) { return formatted("{:016x}", data.fingerprint()); })
      .def("first_documents", first_documents, "count"_a)
      .def_property_readonly("document_count",
                             [](const Dataset& data) { return data.documents().size(); })
      .def(
          "tokens_of",
          [](const Dataset& data, int64_t document) { return data.read(document).tokens; },
          "document"_a)
      .def("location_of_longest",
           [](const Dataset& data) { return text_of(data.location_of_longest()); })
      .def("count_images", count_pictures)
      .def("sequence_lengths", row_lengths)
      .def(
          "overlap",
          [](const Dataset& data, const Dataset& other) {
            return overlap(data.packed_index().statistics, names_of(data),
                           other.packed_index().statistics, names_of(other));
          },
          "other"_a);
  py::class_<PromptDataset>(module, "PromptDataset")
      .def(py::init(&make_prompts), "tokens"_a, "offsets"_a, "answers"_a, "desirable"_a, "places"_a,
           "place_prefix"_a, "max_length"_a = 0, "files"_a = Files{}, "image_store"_a = py::none())
      .def_property_readonly(
          "summary", [](const PromptDataset& data) { return dict_of(data.summary(), data.size()); })
      .def_property_readonly(
          "statistics",
          [](const PromptDataset& data) { return dict_of(data.statistics(), names_of(data)); })
      .def("location_of_longest",
           [](const PromptDataset& data) { return text_of(data.location_of_longest()); })
      .def(
          "only",
          [](const PromptDataset& data, const std::vector<int64_t>& kept) {
            return data.select(kept);
          },
          "examples"_a)
      .def(
          "overlap",
          [](const PromptDataset& data, const PromptDataset& other) {
            return overlap(data.statistics(), names_of(data), other.statistics(), names_of(other));
          },
          "other"_a);
  module.def(
      "packed_rows",
      [](const std::vector<int64_t>& lengths, int64_t capacity) {
        return data::pack(lengths, capacity, true).size();
      },
      "lengths"_a, "capacity"_a, WithoutGil());
  module.def("mix", mix, "sources"_a, "mixing_json"_a);
}

}  // namespace burnish::bindings
