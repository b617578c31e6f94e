// The part of Layout that stores it.

#include <algorithm>
#include <nlohmann/json.hpp>

#include "burnish/data/packed_index.h"

namespace burnish::data {
namespace {

constexpr const char* kLayoutKind = "rows";
constexpr int64_t kLayoutVersion = 1;

/// Calls `visit` with the name of each number that is saved, and the number.
template <class AnyLayout, class Visit>
void for_each_number(AnyLayout& layout, Visit visit) {
  visit("examples", layout.summary.examples);
  visit("dropped", layout.summary.dropped);
  visit("truncated", layout.summary.truncated);
  visit("tokens", layout.summary.tokens);
  visit("targets", layout.summary.targets);
  visit("longest", layout.summary.longest);
  visit("first_truncated", layout.truncated.first);
  visit("unstopped", layout.missing_stop.count);
  visit("first_unstopped", layout.missing_stop.first);
  visit("longest_row", layout.longest_sequence);
  visit("least_id", layout.min_id);
  visit("most_id", layout.max_id);
}

}  // namespace

void PackedIndex::save(const store::Path& path) const {
  store::SectionWriter file(path);
  file.add("picks", examples);
  file.add("documents", documents);
  file.add("row_documents", sequences.items);
  file.add("row_ends", sequences.ends);
  file.append("sources", std::as_bytes(std::span(sources)));
  file.append("fingerprint", std::as_bytes(std::span(&fingerprint, 1)));
  statistics.save(file);
  Json about{{"first_dropped", summary.first_dropped}};
  for_each_number(*this, [&](const char* name, int64_t number) { about[name] = number; });
  file.commit(kLayoutKind, kLayoutVersion, about);
}

bool PackedIndex::is_in_bounds(const Corpora& corpora) const {
  const auto is_pick = [&](ExampleRef pick) {
    return pick.source() < corpora.size() && pick.example() < corpora[pick.source()]->size();
  };
  const auto is_document = [&](const Document& document) {
    return document.example >= 0 && document.example < examples.size() && document.start >= 0 &&
           document.targets > 0 && document.targets < document.length &&
           document.length <= summary.longest;
  };
  const auto is_item = [&](int64_t item) { return item >= 0 && item < documents.size(); };
  const auto& [items, ends] = sequences;
  const bool holds = sources.size() == corpora.size() && std::ranges::all_of(examples, is_pick) &&
                     std::ranges::all_of(documents, is_document) &&
                     std::ranges::all_of(items, is_item) && !ends.empty() && ends[0] > 0 &&
                     std::ranges::is_sorted(ends) && ends.end()[-1] == items.size();
  for (const store::MappedBuffer* read :
       {&examples.buffer(), &documents.buffer(), &items.buffer(), &ends.buffer()})
    read->release();
  return holds;
}

PackedIndex PackedIndex::load(const store::Path& path) {
  const store::SectionReader file(path, kLayoutKind, kLayoutVersion);
  const auto counts = file.array<SourceCounts>("sources");
  PackedIndex layout{
      .examples = file.array<ExampleRef>("picks"),
      .documents = file.array<Document>("documents"),
      .sequences = Bins{file.array<int64_t>("row_documents"), file.array<int64_t>("row_ends")},
      .sources = {counts.begin(), counts.end()},
      .statistics = DatasetStatistics::load(file)};
  for (const uint64_t saved : file.array<uint64_t>("fingerprint")) layout.fingerprint = saved;
  for_each_number(layout, [&](const char* name, int64_t& number) {
    number = file.metadata().get<int64_t>(name);
  });
  file.metadata().update("first_dropped", layout.summary.first_dropped);
  layout.truncated.count = layout.summary.truncated;
  return layout;
}

}  // namespace burnish::data
