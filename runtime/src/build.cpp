#include "build.h"

#include <unistd.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "backends/cuda.h"
#include "pipelines/ports.h"
#include "pipelines/probe.h"

namespace libfocus {
namespace {

using Files = std::map<std::string, FileRecord>;

// Keys that this release does not know are kept.
Manifest with_build(const Folder& folder, const Build& build, const Files& engines) {
  auto json = nlohmann::ordered_json::parse(folder.manifest.json);
  auto builds = nlohmann::ordered_json::array();
  builds.push_back({{"library", build.library},
                    {"version", build.version},
                    {"gpu", *build.gpu},
                    {"stages", build.stages}});
  const std::vector<Build>& earlier = folder.manifest.builds;
  const auto is_replaced = [&](const Build& each) {
    return each.library == build.library && each.gpu == build.gpu;
  };
  Files listed = engines;
  for (size_t n = 0; n < earlier.size(); ++n) {
    if (!is_replaced(earlier[n])) builds.push_back(json["builds"][n]);
    for (const std::string& name : earlier[n].stages) {
      json["files"].erase(name);
      if (!is_replaced(earlier[n])) listed[name] = folder.manifest.files.at(name);
    }
  }
  for (const auto& [name, file] : listed)
    json["files"][name] = {{"size", file.size}, {"sha256", file.sha256}};
  json["builds"] = builds;
  json["sha256"] = "";
  json["sha256"] = sha256_of_text(json.dump());
  return parse_manifest(json.dump(2) + "\n", folder.path / kManifest);
}

void remove_unlisted(const fs::path& folder, const Files& files, const Manifest& manifest) {
  std::error_code ignored;
  for (const auto& [name, file] : files)
    if (!manifest.files.count(name)) fs::remove(folder / name, ignored);
}

}  // namespace

void build_engines(const fs::path& path, size_t memory_limit) {
  Build build = tensorrt_build_here();
  const Folder folder = open_folder(path);
  const Manifest& earlier = folder.manifest;
  if (access(path.c_str(), W_OK) != 0)
    throw BadFile(path, " is read-only. Build in a copy that can be written.");
  Files engines;
  Folder built{path, {}};
  try {
    for (const std::string& graph : earlier.graphs()) {
      const auto save = [&](std::string_view plan) {
        // With a digest in its name, a rebuild never overwrites a file that the manifest lists.
        const std::string sha256 = sha256_of_text(plan);
        const std::string name =
            text(fs::path(graph).stem().string(), ".", build.library, "-", build.version, ".sm",
                 find_gpu().capability, ".", sha256.substr(0, 8), ".engine");
        engines[name] = {int64_t(plan.size()), sha256};
        build.stages.push_back(name);
        replace_file(path / name, plan);
      };
      build_tensorrt_engine(path / graph, profile_of(earlier, graph),
                            {earlier.needs_exact_fp32(), memory_limit}, save);
    }
    built.manifest = with_build(folder, build, engines);
    proven(built, load_tensorrt(built));
    if (read_manifest(path).json != earlier.json)
      throw Failure(path, " was exported or built again meanwhile. Build again.");
    replace_file(path / kManifest, built.manifest.json);
  } catch (...) {
    remove_unlisted(path, engines, read_manifest(path));
    throw;
  }
  remove_unlisted(path, earlier.files, built.manifest);
}

}  // namespace libfocus
