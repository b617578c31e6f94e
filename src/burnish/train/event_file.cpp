#include "burnish/train/event_file.h"

#include <bit>
#include <chrono>

#include "burnish/core/error.h"

namespace burnish::train {
namespace {

// Field numbers in TensorBoard's event.proto and summary.proto.
enum EventField : uint8_t { kWallTime = 1, kStep = 2, kVersion = 3, kSummary = 5, kSessionLog = 7 };
constexpr int kSummaryValue = 1;
constexpr int kValueTag = 1;
constexpr int kSimpleValue = 2;
constexpr int kSessionStatus = 1;
constexpr int kSessionStart = 1;

template <class T>
std::string raw(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string number_field(int field, uint64_t value) { return varint(field << 3) + varint(value); }
std::string double_field(int field, double value) { return varint(field << 3 | 1) + raw(value); }
std::string float_field(int field, float value) { return varint(field << 3 | 5) + raw(value); }
std::string bytes_field(int field, const std::string& bytes) {
  return varint(field << 3 | 2) + varint(bytes.size()) + bytes;
}

/// The bytes, followed by their masked CRC-32C.
std::string checked(const std::string& bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1) * 0x82f63b78U;
  }
  return bytes + raw(std::rotr(~crc, 15) + 0xa282ead8U);
}

double now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

EventFile::EventFile(const store::Path& folder, int64_t first_step)
    // Readers take the files in the order of their names.
    : path_(folder / formatted("events.out.tfevents.{:.6f}.burnish", now())) {
  std::filesystem::create_directories(folder);
  file_.open(path_, std::ios::binary);
  write_event(0, bytes_field(kVersion, "brain.Event:2"));
  write_event(first_step, bytes_field(kSessionLog, number_field(kSessionStatus, kSessionStart)));
}

void EventFile::write(int64_t step, const objectives::Metrics& scalars) {
  std::string values;
  for (const auto& [tag, value] : scalars) {
    values += bytes_field(kSummaryValue, bytes_field(kValueTag, tag) +
                                             float_field(kSimpleValue, static_cast<float>(value)));
  }
  write_event(step, bytes_field(kSummary, values));
}

void EventFile::write_event(int64_t step, const std::string& fields) {
  const std::string event = double_field(kWallTime, now()) + number_field(kStep, step) + fields;
  if (!(file_ << checked(raw<uint64_t>(event.size())) << checked(event)).flush())
    throw RunError(formatted("{} could not be written. Check the disk's space.", path_.string()));
}

}  // namespace burnish::train
