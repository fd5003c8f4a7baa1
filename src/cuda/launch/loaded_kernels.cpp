#include "cuda/launch/loaded_kernels.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <optional>

#include "cuda/backend.hpp"
#include "cuda/kernels/parameters.hpp"
#include "cuda/launch/devices.hpp"

namespace tilewise::cuda {
namespace {

// Its own lock, so that compiling one kernel holds up no other.
struct Slot {
  std::mutex mutex;
  std::optional<Kernel> kernel;
};

Slot& slot_for(const Gpu& gpu, int instructions, const std::string& name) {
  static std::mutex mutex;
  static std::map<std::pair<const Gpu*, int>, std::map<std::string, Slot>> slots;
  const std::scoped_lock lock(mutex);
  return slots[{&gpu, instructions}][name];
}

}  // namespace

const Kernel& loaded_kernel(const Gpu& gpu, const std::string& name, int shared_bytes,
                            const std::function<Entry()>& make_entry) {
  const Hardware hardware = hardware_of(gpu);
  Slot& slot = slot_for(gpu, hardware.instructions, name);
  const std::scoped_lock lock(slot.mutex);
  if (!slot.kernel) {
    const jit::Binary binary = compiler().build(program_of(make_entry(), hardware));
    const ContextScope context(gpu);
    slot.kernel.emplace(gpu, binary.code, name.c_str(), shared_bytes,
                        hardware.instructions >= kHopper);
  }
  return *slot.kernel;
}

unsigned blocks_for_rows(const Gpu& gpu, core::i64 rows) {
  constexpr core::i64 kRowsPerBlock = kernels::kRowKernelThreads / 32;
  return std::min(core::ceil_div(rows, kRowsPerBlock), core::i64{64} * gpu.multiprocessors());
}

}  // namespace tilewise::cuda
