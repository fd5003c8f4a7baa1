#include "cuda/backend.hpp"

#include <tilewise/error.hpp>

namespace tilewise::cuda {
namespace {

[[noreturn]] void refuse() { throw Unavailable("this build has no GPU kernels"); }

}  // namespace

std::vector<DeviceStatus> devices() { refuse(); }
const jit::Compiler& compiler() { refuse(); }
ForwardPlan::ForwardPlan(const core::AttentionProblem&, int) { refuse(); }
std::size_t ForwardPlan::workspace_bytes() const { refuse(); }
void ForwardPlan::run(const core::AttentionProblem&, const Execution&) const { refuse(); }
void merge(const core::MergeProblem&, std::span<const core::Partial>, int, const Execution&) {
  refuse();
}
std::vector<core::i64> read_back(const core::IndexArray&, int, int, void*) { refuse(); }
std::vector<jit::Program> programs_for(const KernelRequest&) { refuse(); }

}  // namespace tilewise::cuda
