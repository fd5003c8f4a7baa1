#include "jit/compiler.hpp"

#include <algorithm>
#include <list>
#include <mutex>
#include <utility>
#include <vector>

#include <tilewise/error.hpp>

#include "jit/disk_cache.hpp"
#include "jit/nvrtc.hpp"

namespace tilewise::jit {
namespace {

struct Registry {
  std::mutex mutex;
  std::vector<std::filesystem::path> folders;
  std::list<Compiler> loaded;
};

// Never destroyed: other threads may still be compiling when the process exits.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

}  // namespace

Compiler::Compiler(std::shared_ptr<const Nvrtc> nvrtc) : nvrtc_(std::move(nvrtc)) {}

const Compiler& Compiler::find(int newest_major) {
  Registry& known = registry();
  const std::scoped_lock lock(known.mutex);
  for (const Compiler& compiler : known.loaded) {
    if (compiler.nvrtc_->major_version() <= newest_major) {
      return compiler;
    }
  }
  auto nvrtc = std::make_shared<const Nvrtc>(Nvrtc::search(newest_major, known.folders));
  known.loaded.push_back(Compiler(std::move(nvrtc)));
  return known.loaded.back();
}

void Compiler::add_search_folder(const std::filesystem::path& folder) {
  Registry& known = registry();
  const std::scoped_lock lock(known.mutex);
  if (std::ranges::count(known.folders, folder) == 0) {
    known.folders.push_back(folder);
  }
}

std::string Compiler::version() const { return nvrtc_->version(); }

const std::filesystem::path& Compiler::path() const { return nvrtc_->path(); }

Binary Compiler::build(const Program& program) const {
  return cached(entry_name(program, nvrtc_->flags_for(program.target), nvrtc_->release()),
                [&] { return nvrtc_->compile(program); });
}

}  // namespace tilewise::jit
