#include "burnish/comm/watchdog.h"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <mutex>
#include <nlohmann/json.hpp>
#include <thread>

#include "burnish/comm/wait_times.h"
#include "burnish/core/error.h"
#include "burnish/core/fields.h"

namespace burnish::comm {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr auto kBeat = 1s;
constexpr auto kGlance = 50ms;
/// Long enough to see any live rank's beat, and for a rank that has failed too to end by itself.
constexpr auto kGrace = 3s;
constexpr const char* kFault = "burnish/fault";
constexpr std::string_view kMend = "Start the job again with resume_from_checkpoint true.";

std::atomic<int> at_work = 0;

double seconds_since(Clock::time_point then) {
  return std::chrono::duration<double>(Clock::now() - then).count();
}

std::string text_of(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

struct Watcher {
  std::unique_ptr<KeyValueStore> board;
  int64_t rank;
  int64_t size;
  WatchdogOptions options;
  std::atomic<bool> left = false;
  std::atomic<Clock::time_point> last_contact = Clock::now();
  std::mutex beating;
  int64_t beats = 0;
  int64_t neighbour = (rank + 1) % size;
  Json seen;  // the neighbour's last beat
  Clock::time_point seen_at = Clock::now();

  static std::string key_of(int64_t rank) { return formatted("burnish/beat/{}", rank); }

  void beat() {
    const std::scoped_lock lock(beating);
    const WaitScope::Status wait = WaitScope::current();
    board->set(key_of(rank),
               text_of({{"beat", ++beats},
                        {"who", formatted("process {} on {}", getpid(), options.host)},
                        {"left", left.load()},
                        {"in", wait.what},
                        {"for", wait.seconds}}));
  }

  [[nodiscard]] Json beat_of(int64_t other) const {
    return Json::parse(board->get(key_of(other)).value_or("{}"));
  }

  [[nodiscard]] static std::string lost(int64_t other, const Json& last) {
    return formatted("Rank {} ({}) {}. {}", other, last.value("who", "not yet started"),
                     last.value("left", false) ? "left the job while the others were still at work"
                                               : "has died or cannot be reached",
                     kMend);
  }

  /// The job's first failure, which is this one if there was none.
  [[nodiscard]] Json record(const std::string& message, int status) const {
    return Json::parse(
        board->set_if_absent(kFault, text_of({{"message", message}, {"status", status}})));
  }

  [[nodiscard]] std::string words_for_this_host(const Json& fault) const {
    const std::string own = std::to_string(rank);
    const bool first = board->set_if_absent("burnish/told/" + options.host, own) == own;
    return first ? fault.value("message", "") : "";
  }

  void end_process(const std::string& message, int status) const {
    if (left) return;
    if (!message.empty()) std::fputs(formatted("error: {}\n", message).c_str(), stderr);
    std::_Exit(status);
  }

  [[nodiscard]] std::optional<std::string> deadlock() const {
    if (WaitScope::current().seconds < options.deadlock_timeout_seconds) return std::nullopt;
    std::vector<std::string> places;
    for (int64_t other = 0; other < size; ++other) {
      const Json last = beat_of(other);
      if (last.value("left", false)) return lost(other, last);
      if (last.value("for", 0.0) < options.deadlock_timeout_seconds) return std::nullopt;
      if (other < 8) places.push_back(formatted("rank {}: {}", other, last.value("in", "")));
    }
    return formatted(
        "All ranks have waited for each other for ddp_timeout, {} s ({}). Have every rank make the "
        "same calls, or on a very slow link raise ddp_timeout.",
        options.deadlock_timeout_seconds, joined(places, "; "));
  }

  /// Returns the job's failure, if there is one.
  std::optional<Json> look() {
    // Time for which this rank or the store stood still is not held against the neighbour.
    if (seconds_since(last_contact) > options.heartbeat_timeout_seconds / 2) seen_at = Clock::now();
    beat();
    const Json now = beat_of(neighbour);
    const auto fault = board->get(kFault);
    last_contact = Clock::now();
    if (fault) return Json::parse(*fault);
    const bool is_spared = now.empty() || (now.value("left", false) && at_work == 0);
    if (now != std::exchange(seen, now) || is_spared) seen_at = Clock::now();
    const auto found = seconds_since(seen_at) > options.heartbeat_timeout_seconds
                           ? lost(neighbour, now)
                           : deadlock();
    return found ? std::optional(record(*found, 1)) : std::nullopt;
  }

  void patrol() {
    for (; !left; std::this_thread::sleep_for(kBeat)) {
      try {
        if (const auto fault = look()) {
          std::this_thread::sleep_for(kGrace);
          if (!left) end_process(words_for_this_host(*fault), fault->value("status", 1));
        }
      } catch (const std::exception&) {
        continue;  // If the store stays away, the other thread acts.
      }
    }
  }

  /// A call to a store whose host is gone may never return, so another thread times them.
  void guard_contact() const {
    for (int64_t misses = 0; !left; std::this_thread::sleep_for(kBeat)) {
      misses = Clock::now() > last_contact.load() + kGrace + 2 * kBeat ? misses + 1 : 0;
      const bool needs_others = at_work > 0 || WaitScope::current().seconds > 1;
      if (static_cast<double>(misses) <= options.heartbeat_timeout_seconds || !needs_others)
        continue;
      end_process(formatted("Rank {} has lost the host where the ranks met, which is usually rank "
                            "0's. {}",
                            rank, kMend),
                  1);
    }
  }

  [[nodiscard]] std::optional<std::string> culprit() const {
    std::vector<Json> before(size);
    for (int64_t other = 0; other < size; ++other) before[other] = beat_of(other);
    for (const auto start = Clock::now(); Clock::now() < start + kGrace;) {
      if (const auto fault = board->get(kFault)) return Json::parse(*fault).value("message", "");
      std::this_thread::sleep_for(kGlance);
    }
    for (int64_t other = 0; other < size; ++other) {
      if (other != rank && beat_of(other) == before[other])
        return record(lost(other, before[other]), 1).value("message", "");
    }
    return std::nullopt;
  }
};

/// Never destroyed, since its threads may be inside a call to the store when the process ends.
std::atomic<Watcher*> the_watcher = nullptr;

/// What `ask` gives, unless the store is gone or does not answer.
std::optional<std::string> within_seconds(std::function<std::optional<std::string>(Watcher&)> ask) {
  Watcher* watcher = the_watcher;
  if (watcher == nullptr) return std::nullopt;
  std::packaged_task task([watcher, ask = std::move(ask)] { return ask(*watcher); });
  auto answer = task.get_future();
  std::thread(std::move(task)).detach();
  if (answer.wait_for(3 * kGrace) != std::future_status::ready) return std::nullopt;
  try {
    return answer.get();
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

}  // namespace

void Watchdog::start(Transport& world, const WatchdogOptions& options) {
  if (the_watcher != nullptr || world.size() == 1) return;
  auto* watcher = new Watcher{world.connect_store(), world.rank(), world.size(), options};
  the_watcher = watcher;
  watcher->beat();
  std::thread([watcher] { watcher->patrol(); }).detach();
  std::thread([watcher] { watcher->guard_contact(); }).detach();
}

Watchdog::ActiveScope::ActiveScope() { ++at_work; }
Watchdog::ActiveScope::~ActiveScope() { --at_work; }

void Watchdog::leave() {
  within_seconds([](Watcher& watcher) {
    if (!watcher.left.exchange(true)) watcher.beat();
    return std::nullopt;
  });
}

std::string Watchdog::fail(const std::string& message, int exit_status) {
  const auto words = within_seconds([=](Watcher& watcher) {
    watcher.left = true;
    // A failure that all ranks share is told by the first, and is no one rank's fault.
    for (int i = 0; watcher.rank > 0 && i < 20 && !watcher.board->get(kFault); ++i)
      std::this_thread::sleep_for(kGlance);
    const bool plain = watcher.rank == 0 || exit_status == 2 || message.starts_with("Rank ");
    return watcher.words_for_this_host(watcher.record(
        plain ? message : formatted("Rank {} failed: {}", watcher.rank, message), exit_status));
  });
  return words.value_or(message);
}

std::string Watchdog::explain(const std::string& symptom) {
  return within_seconds(&Watcher::culprit).value_or(symptom);
}

}  // namespace burnish::comm
