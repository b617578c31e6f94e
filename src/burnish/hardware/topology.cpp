#include "burnish/hardware/topology.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <sstream>

#include "burnish/core/error.h"

namespace burnish::hardware {
namespace {

using Words = std::vector<std::string>;

// From near to far. Old drivers say SOC for SYS, and PSB for a switch on the GPU's own board.
constexpr std::array<std::string_view, 8> kPciePaths{"PSB",  "PIX", "PXB", "PHB",
                                                     "NODE", "SOC", "SYS", "N/A"};
constexpr const char* kSaveAgain = "Save it again with `nvidia-smi topo -m > topology.txt`.";

/// The length of an ANSI color code at the start of `text`. A pasted one may have lost its escape.
size_t color_code_length(std::string_view text) {
  size_t start = 0;
  for (const std::string_view escape :
       {"\x1b", "^[", "\\x1b", "\\033", "\\e", "\uFFFD", "\u241B"}) {
    if (text.starts_with(escape)) start = escape.size();
  }
  if (text.size() <= start || text[start] != '[') return 0;
  const size_t end = text.substr(0, 24).find_first_not_of("0123456789;", start + 1);
  return end != std::string_view::npos && text[end] == 'm' ? end + 1 : 0;
}

Words words_in(std::string_view line) {
  std::string plain;
  while (!line.empty()) {
    size_t blank = color_code_length(line);
    for (const std::string_view space : {"\u00A0", "\uFEFF"})
      blank = line.starts_with(space) ? space.size() : blank;
    plain += blank > 0 ? ' ' : line.front();
    line.remove_prefix(std::max<size_t>(blank, 1));
  }
  Words words;
  std::istringstream stream(plain);
  for (std::string word; stream >> word;) words.push_back(word);
  return words;
}

/// The number after a prefix, or 0 if the word is anything else.
int number_after(std::string_view prefix, std::string_view word) {
  int number = 0;
  if (!word.starts_with(prefix)) return 0;
  const char* end = word.data() + word.size();
  return std::from_chars(word.data() + prefix.size(), end, number).ptr == end ? number : 0;
}

bool is_path(const std::string& word) {
  return word == "X" || nvlinks_in(word) > 0 || std::ranges::count(kPciePaths, word) > 0;
}

bool is_header(const Words& words) {
  const bool names_gpu =
      !words.empty() && (words[0] == "GPU0" || number_after("GPU", words[0]) > 0);
  return names_gpu && (words.size() == 1 || !is_path(words[1]));
}

void read_row(const Words& words, const std::string& at, Topology& topology) {
  const size_t index = topology.paths.size();
  const size_t count = topology.devices.size();
  Topology::Device& current = topology.devices[index];
  require(words[0] == current.name, "{}: expected the row of {}, but got {}. {}", at, current.name,
          words[0], kSaveAgain);
  const auto end = std::find_if_not(words.begin() + 1, words.end(), is_path);
  require(static_cast<size_t>(end - words.begin()) > count,
          "{}: the row of {} has {} links, but the table has {} columns. {}", at, current.name,
          end - words.begin() - 1, count, kSaveAgain);
  const Words& row = topology.paths.emplace_back(&words[1], &words[count] + 1);
  for (size_t other = 0; other < count; ++other) {
    const std::string& name = topology.devices[other].name;
    require((row[other] == "X") == (other == index),
            "{}: {} to {} is {}, but X belongs on the diagonal and nowhere else. {}", at,
            current.name, name, row[other], kSaveAgain);
    if (other >= index) continue;
    require(row[other] == topology.paths[other][index],
            "{}: {} to {} is {}, but the reverse direction is {}. {}", at, current.name, name,
            row[other], topology.paths[other][index], kSaveAgain);
  }
  const auto after = [&](size_t column) {
    const size_t i = 1 + count + column;
    return i < words.size() && words[i] != "N/A" ? words[i] : "";
  };
  current.cpus = after(0);
  current.numa = after(1);
}

}  // namespace

int nvlinks_in(const std::string& path) { return std::max(number_after("NV", path), 0); }

int distance_of(const std::string& path) {
  if (const int links = nvlinks_in(path); links > 0) return -links;
  return static_cast<int>(std::ranges::find(kPciePaths, path) - kPciePaths.begin());
}

Topology Topology::parse(std::string_view text, const std::string& source) {
  Topology topology;
  std::string lines(text);
  if (lines.find('\n') == std::string::npos) std::ranges::replace(lines, '\r', '\n');
  std::istringstream stream(lines);
  int64_t number = 0;
  for (std::string line; std::getline(stream, line);) {
    ++number;
    const Words words = words_in(line);
    if (words.empty()) continue;
    if (topology.devices.empty()) {
      if (!is_header(words)) continue;
      for (const std::string& word : words) {
        if (word == "CPU" || word == "NUMA") break;
        topology.devices.push_back({word});
      }
    } else if (topology.paths.size() < topology.devices.size()) {
      read_row(words, formatted("{}, line {}", source, number), topology);
    } else if (words.size() == 2) {
      for (Device& each : topology.devices) {
        if (words[0] == each.name + ":") each.alias = words[1];
      }
    }
  }
  require(!topology.devices.empty(), "{} has no table with a column GPU0. {}", source, kSaveAgain);
  if (const size_t rows = topology.paths.size(); rows < topology.devices.size())
    reject("{} ends before the row of {}. {}", source, topology.devices[rows].name, kSaveAgain);
  return topology;
}

std::vector<Topology::Link> Topology::links() const {
  std::vector<Link> all;
  for (size_t a = 0; a < devices.size(); ++a) {
    for (size_t b = a + 1; b < devices.size(); ++b) {
      if (devices[a].is_gpu() || devices[b].is_gpu())
        all.push_back({devices[a].name, devices[b].name, paths[a][b]});
    }
  }
  return all;
}

std::vector<size_t> Topology::gpus() const {
  std::vector<size_t> found;
  for (size_t i = 0; i < devices.size(); ++i) {
    if (devices[i].is_gpu()) found.push_back(i);
  }
  return found;
}

double Topology::min_bandwidth() const {
  constexpr double kNvlink = 25e9;
  constexpr double kPcie = 25e9;  // generation 4, with 16 lanes
  double slowest = 0;
  for (const size_t a : gpus()) {
    for (const size_t b : gpus()) {
      const int count = nvlinks_in(paths[a][b]);
      const bool through_cpu = distance_of(paths[a][b]) >= distance_of("PHB");
      const double current = count > 0 ? count * kNvlink : through_cpu ? kPcie / 2 : kPcie;
      if (a != b && (slowest == 0 || current < slowest)) slowest = current;
    }
  }
  return slowest;
}

std::string Topology::table() const {
  size_t width = 6;
  for (const Device& device : devices) width = std::max(width, device.name.size() + 2);
  const auto cell = [&](const std::string& text) { return formatted("{:<{}}", text, width); };
  std::string text = "  " + cell("");
  for (const Device& device : devices) text += cell(device.name);
  text += "nearest\n";
  for (size_t row = 0; row < devices.size(); ++row) {
    const Device& device = devices[row];
    text += "  " + cell(device.name);
    for (const std::string& path : paths[row]) text += cell(path);
    Words notes;
    if (!device.cpus.empty()) notes.push_back("CPUs " + device.cpus);
    if (!device.numa.empty()) notes.push_back("NUMA " + device.numa);
    if (!device.alias.empty()) notes.push_back("(" + device.alias + ")");
    text += joined(notes);
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

}  // namespace burnish::hardware
