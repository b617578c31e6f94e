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

constexpr auto kHeartbeatInterval = 1s;
constexpr auto kPollInterval = 50ms;
/// Long enough to see any live rank's heartbeat, and for a failed rank to exit by itself.
constexpr auto kGracePeriod = 3s;
constexpr const char* kFailureKey = "burnish/fault";
constexpr std::string_view kRestartHint = "Start the job again with resume_from_checkpoint true.";

std::atomic<int> active_scopes = 0;

double seconds_since(Clock::time_point then) {
  return std::chrono::duration<double>(Clock::now() - then).count();
}

std::string dump_json(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

struct WatchdogState {
  std::unique_ptr<KeyValueStore> kv_store;
  int64_t rank;
  int64_t size;
  WatchdogOptions options;
  std::atomic<bool> left = false;
  std::atomic<Clock::time_point> last_contact = Clock::now();
  std::mutex heartbeat_mutex;
  int64_t heartbeats = 0;
  int64_t neighbor = (rank + 1) % size;
  Json seen;  // the neighbor's last heartbeat
  Clock::time_point seen_at = Clock::now();

  static std::string key_of(int64_t rank) { return formatted("burnish/beat/{}", rank); }

  void send_heartbeat() {
    const std::scoped_lock lock(heartbeat_mutex);
    const WaitScope::Status wait = WaitScope::current();
    kv_store->set(key_of(rank),
                  dump_json({{"beat", ++heartbeats},
                             {"who", formatted("process {} on {}", getpid(), options.host)},
                             {"left", left.load()},
                             {"in", wait.what},
                             {"for", wait.seconds}}));
  }

  [[nodiscard]] Json heartbeat_of(int64_t other) const {
    return Json::parse(kv_store->get(key_of(other)).value_or("{}"));
  }

  [[nodiscard]] static std::string lost_rank_message(int64_t other, const Json& last) {
    return formatted("Rank {} ({}) {}. {}", other, last.value("who", "not yet started"),
                     last.value("left", false) ? "left the job while the others were still at work"
                                               : "has died or cannot be reached",
                     kRestartHint);
  }

  /// Publishes a failure unless one is published already, and returns the job's first failure.
  [[nodiscard]] Json publish_failure(const std::string& message, int status) const {
    return Json::parse(kv_store->set_if_absent(
        kFailureKey, dump_json({{"message", message}, {"status", status}})));
  }

  [[nodiscard]] std::string message_for_this_host(const Json& failure) const {
    const std::string local = std::to_string(rank);
    const bool first = kv_store->set_if_absent("burnish/told/" + options.host, local) == local;
    return first ? failure.value("message", "") : "";
  }

  void exit_process(const std::string& message, int status) const {
    if (left) return;
    if (!message.empty()) std::fputs(formatted("error: {}\n", message).c_str(), stderr);
    std::_Exit(status);
  }

  [[nodiscard]] std::optional<std::string> detect_deadlock() const {
    if (WaitScope::current().seconds < options.deadlock_timeout_seconds) return std::nullopt;
    std::vector<std::string> waits;
    for (int64_t other = 0; other < size; ++other) {
      const Json last = heartbeat_of(other);
      if (last.value("left", false)) return lost_rank_message(other, last);
      if (last.value("for", 0.0) < options.deadlock_timeout_seconds) return std::nullopt;
      if (other < 8) waits.push_back(formatted("rank {}: {}", other, last.value("in", "")));
    }
    return formatted(
        "All ranks have waited for each other for ddp_timeout, {} s ({}). Have every rank make the "
        "same calls, or on a very slow link raise ddp_timeout.",
        options.deadlock_timeout_seconds, joined(waits, "; "));
  }

  /// One round of heartbeats. Returns the job's failure, if there is one.
  std::optional<Json> poll() {
    // A stall of this rank or of the store does not count as the neighbor's silence.
    if (seconds_since(last_contact) > options.heartbeat_timeout_seconds / 2) seen_at = Clock::now();
    send_heartbeat();
    const Json now = heartbeat_of(neighbor);
    const auto failure = kv_store->get(kFailureKey);
    last_contact = Clock::now();
    if (failure) return Json::parse(*failure);
    const bool is_exempt = now.empty() || (now.value("left", false) && active_scopes == 0);
    if (now != std::exchange(seen, now) || is_exempt) seen_at = Clock::now();
    const auto found = seconds_since(seen_at) > options.heartbeat_timeout_seconds
                           ? lost_rank_message(neighbor, now)
                           : detect_deadlock();
    return found ? std::optional(publish_failure(*found, 1)) : std::nullopt;
  }

  void monitor_heartbeats() {
    for (; !left; std::this_thread::sleep_for(kHeartbeatInterval)) {
      try {
        if (const auto failure = poll()) {
          std::this_thread::sleep_for(kGracePeriod);
          if (!left) exit_process(message_for_this_host(*failure), failure->value("status", 1));
        }
      } catch (const std::exception&) {
        continue;  // monitor_store handles a store that stays unreachable.
      }
    }
  }

  /// A call to a store whose host is gone may never return, so a second thread watches for that.
  void monitor_store() const {
    for (int64_t misses = 0; !left; std::this_thread::sleep_for(kHeartbeatInterval)) {
      misses = Clock::now() > last_contact.load() + kGracePeriod + 2 * kHeartbeatInterval
                   ? misses + 1
                   : 0;
      const bool needs_others = active_scopes > 0 || WaitScope::current().seconds > 1;
      if (static_cast<double>(misses) <= options.heartbeat_timeout_seconds || !needs_others)
        continue;
      exit_process(formatted("Rank {} has lost the rendezvous host, which is usually rank 0's. {}",
                             rank, kRestartHint),
                   1);
    }
  }

  /// The published failure, or else a rank whose heartbeat has stopped.
  [[nodiscard]] std::optional<std::string> diagnose() const {
    std::vector<Json> before(size);
    for (int64_t other = 0; other < size; ++other) before[other] = heartbeat_of(other);
    for (const auto start = Clock::now(); Clock::now() < start + kGracePeriod;) {
      if (const auto failure = kv_store->get(kFailureKey))
        return Json::parse(*failure).value("message", "");
      std::this_thread::sleep_for(kPollInterval);
    }
    for (int64_t other = 0; other < size; ++other) {
      if (other != rank && heartbeat_of(other) == before[other])
        return publish_failure(lost_rank_message(other, before[other]), 1).value("message", "");
    }
    return std::nullopt;
  }
};

/// Never destroyed, since its threads may be inside a call to the store when the process ends.
std::atomic<WatchdogState*> watchdog_state = nullptr;

/// Runs `query` on another thread. Returns nothing if the store is gone or times out.
std::optional<std::string> query_with_timeout(
    std::function<std::optional<std::string>(WatchdogState&)> query) {
  WatchdogState* state = watchdog_state;
  if (state == nullptr) return std::nullopt;
  std::packaged_task task([state, query = std::move(query)] { return query(*state); });
  auto result = task.get_future();
  std::thread(std::move(task)).detach();
  if (result.wait_for(3 * kGracePeriod) != std::future_status::ready) return std::nullopt;
  try {
    return result.get();
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

}  // namespace

void Watchdog::start(Transport& world, const WatchdogOptions& options) {
  if (watchdog_state != nullptr || world.size() == 1) return;
  auto* state = new WatchdogState{world.connect_store(), world.rank(), world.size(), options};
  watchdog_state = state;
  state->send_heartbeat();
  std::thread([state] { state->monitor_heartbeats(); }).detach();
  std::thread([state] { state->monitor_store(); }).detach();
}

Watchdog::ActiveScope::ActiveScope() { ++active_scopes; }
Watchdog::ActiveScope::~ActiveScope() { --active_scopes; }

void Watchdog::leave() {
  query_with_timeout([](WatchdogState& state) {
    if (!state.left.exchange(true)) state.send_heartbeat();
    return std::nullopt;
  });
}

std::string Watchdog::fail(const std::string& message, int exit_status) {
  const auto shown = query_with_timeout([=](WatchdogState& state) {
    state.left = true;
    // Rank 0 gets a head start, so that a failure on all ranks is not blamed on another one.
    for (int i = 0; state.rank > 0 && i < 20 && !state.kv_store->get(kFailureKey); ++i)
      std::this_thread::sleep_for(kPollInterval);
    const bool omits_rank = state.rank == 0 || exit_status == 2 || message.starts_with("Rank ");
    return state.message_for_this_host(state.publish_failure(
        omits_rank ? message : formatted("Rank {} failed: {}", state.rank, message), exit_status));
  });
  return shown.value_or(message);
}

std::string Watchdog::explain(const std::string& symptom) {
  return query_with_timeout(&WatchdogState::diagnose).value_or(symptom);
}

}  // namespace burnish::comm
