#include "burnish/train/rank_checks.h"

#include <chrono>
#include <nlohmann/json.hpp>
#include <random>
#include <thread>

#include "burnish/core/error.h"
#include "burnish/core/fields.h"
#include "burnish/train/checkpoint/signature.h"

namespace burnish::train {

void require_same_signature(const comm::Mesh& mesh, const objectives::RunSignature& signature) {
  if (mesh.is_single_process()) return;
  Json local = signature.strict;
  local.update(Json(signature.advisory));
  const auto each = mesh.world.all_gather_object(
      "starting a run", local.dump(-1, ' ', false, Json::error_handler_t::replace));
  const Json first = Json::parse(each[0]);
  for (size_t rank = 1; rank < each.size(); ++rank) {
    if (each[rank] == each[0]) continue;
    const Json theirs = Json::parse(each[rank]);
    for (const auto& [name, value] : first.items()) {
      const std::string other = theirs.value(name, "unset");
      require(other == value.get<std::string>(),
              "The ranks differ in {}: rank 0 has {}, but rank {} has {}. Give every rank the same "
              "options and all of the data, which Burnish shards itself.",
              setting_label(name), value.get<std::string>(), rank, other);
    }
  }
}

void require_shared_folder(const comm::Mesh& mesh, const store::Path& folder) {
  if (mesh.is_single_process()) return;
  namespace fs = std::filesystem;
  const std::string name = mesh.world.run_on_all_ranks("marking output_dir", [&] {
    std::string local = formatted(".burnish-{:08x}", std::random_device()());
    if (mesh.is_rank_zero()) store::write_files(folder, {{local, ""}});
    return local;
  })[0];
  // A network file system may cache that the folder was missing, and show a new file late.
  std::error_code ignored;
  fs::create_directories(folder, ignored);
  const auto until = std::chrono::steady_clock::now() + std::chrono::seconds(10);
  while (!fs::exists(folder / name) && std::chrono::steady_clock::now() < until)
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
  const int64_t missing_rank = mesh.world.host_max(
      "looking at output_dir", fs::exists(folder / name) ? 0 : mesh.world.rank());
  if (mesh.is_rank_zero()) fs::remove(folder / name);
  require(missing_rank == 0,
          "Rank {} does not see the folder {} that rank 0 writes to. Put output_dir on a file "
          "system that all machines share.",
          missing_rank, folder.string());
}

}  // namespace burnish::train
